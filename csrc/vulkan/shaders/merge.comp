#version 460
// Joins each head's partials, with its sink, and applies its gate.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { MergeArguments merge; };

#include "target.glsl"

// Up to four values of one head, from that column of the row on. Any padding is zeros.
vec4 merged(uint row, uint column) {
  const uint head = column / merge.head_stride;
  const uint first = column % merge.head_stride;
  if (head >= merge.heads || first >= merge.size) return vec4(0);
  const uvec4 dimensions = min(first + uvec4(0, 1, 2, 3), merge.size - 1);
  const uint stride = merge.size + 2;
  const uint begin = (row * merge.heads + head) * merge.splits * stride;
  const uint end = begin + merge.splits * stride;
  Floats partials = Floats(merge.partials);
  const float sink = Floats(or_else(merge.sinks, merge.partials)).at[head];
  float largest = is_given(merge.sinks) ? sink : -3e38;
  for (uint start = begin; start < end; start += stride) {
    largest = max(largest, partials.at[start + merge.size]);
  }
  vec4 values = vec4(0);
  float total = is_given(merge.sinks) ? exp(sink - largest) : 0;
  for (uint start = begin; start < end; start += stride) {
    const float share = exp(max(partials.at[start + merge.size] - largest, -200));
    UNROLLED(i, 4) values[i] += share * partials.at[start + dimensions[i]];
    total += share * partials.at[start + merge.size + 1];
  }
  values /= total;
  if (!is_given(merge.gates)) return values;
  const uint gate = row * merge.gate_stride + head * merge.gate_head_stride + first;
  return values * sigmoid(Quads(merge.gates).at[gate / 4]);
}

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint quad = gl_GlobalInvocationID.x;
  vec4 values = merged(row, 4 * quad);
  for (uint i = 1; i < 4 && merge.head_stride % 4 != 0; ++i) values[i] = merged(row, 4 * quad + i).x;
  put(merge.target, row, quad, values, quad / 8 * 32 < merge.heads * merge.head_stride);
}
