#version 460
// The activation between a feed-forward's two products; kernels::Gating gives the formula.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { GateArguments gating; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i >= gating.width) return;
  const bool apart = is_given(gating.ups);
  EACH_ROW(row, gating.count) {
    const uint place = row * gating.input_stride + (apart ? i : 2 * i);
    float gate = Floats(gating.gates).at[place];
    float up = apart ? Floats(gating.ups).at[place] : Floats(gating.gates).at[place + 1];
    // A limit must not hide what is not finite. NaN passes every comparison by.
    if (gate > gating.limit && !isinf(gate)) gate = gating.limit;
    if (abs(up) > gating.limit && !isinf(up)) up = sign(up) * gating.limit;
    Floats(gating.outputs).at[row * gating.output_stride + i] =
        gate * sigmoid(gating.sharpness * gate) * (up + gating.up_offset);
  }
}
