#version 460
// The activation between a feed-forward's two products; kernels::Gating gives the formula.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { GateArguments gating; };

layout(constant_id = 0) const uint FUNCTION = 0;  // a kernels::Gating::Function

float activated(float x) {
  // A limit must not hide what is not finite. NaN passes every comparison by.
  if (x > gating.limit && !isinf(x)) x = gating.limit;
  if (FUNCTION == 0) return x * sigmoid(gating.sharpness * x);
  if (FUNCTION == 1) return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x));
  return x < 0 && !isinf(x) ? 0 : x * x;
}

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i >= gating.width) return;
  const bool apart = is_given(gating.ups);
  EACH_ROW(row, gating.count) {
    const uint place = row * gating.input_stride + (apart ? i : 2 * i);
    float value = apart ? Floats(gating.ups).at[place] : Floats(gating.gates).at[place + 1];
    if (is_given(gating.gates)) {
      if (abs(value) > gating.limit && !isinf(value)) value = sign(value) * gating.limit;
      value = activated(Floats(gating.gates).at[place]) * (value + gating.up_offset);
    } else {
      value = activated(value);
    }
    Floats(gating.outputs).at[row * gating.output_stride + i] = value;
  }
}
