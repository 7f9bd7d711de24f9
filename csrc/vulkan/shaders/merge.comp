#version 460
// Joins the partials of one head, with its sink, and applies its gate.
#include "common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { MergeArguments merge; };

void main() {
  const uint head = gl_WorkGroupID.x;
  const uint stride = merge.size + 2;
  const bool has_sink = is_given(merge.sinks);
  const float sink = has_sink ? Floats(merge.sinks).at[head] : -3e38;
  EACH_ROW(row, merge.count) {
    const uint first = (row * gl_NumWorkGroups.x + head) * merge.splits * stride;
    Floats partials = Floats(plus(merge.partials, 4 * first));
    float largest = sink;
    for (uint split = 0; split < merge.splits; ++split) {
      largest = max(largest, partials.at[split * stride + merge.size]);
    }
    for (uint i = gl_LocalInvocationID.x; i < merge.size; i += gl_WorkGroupSize.x) {
      vec2 total = vec2(0, has_sink ? exp(sink - largest) : 0);
      for (uint start = 0; start < merge.splits * stride; start += stride) {
        const float share = exp(max(partials.at[start + merge.size] - largest, -200));
        total += share * vec2(partials.at[start + i], partials.at[start + merge.size + 1]);
      }
      float value = total.x / total.y;
      if (is_given(merge.gates)) {
        const uint gate = row * merge.gate_stride + head * merge.gate_head_stride + i;
        value *= sigmoid(Floats(merge.gates).at[gate]);
      }
      Floats(merge.outputs).at[row * merge.output_stride + head * merge.size + i] = value;
    }
  }
}
