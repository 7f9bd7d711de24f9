#version 460
// The activation between a feed-forward's two products; kernels::Gating gives the formula.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { GateArguments gating; };
layout(constant_id = 0) const uint FUNCTION = 0;  // a kernels::Gating::Function

#include "target.glsl"

float activated(float x) {
  // A limit must not hide what is not finite. NaN passes every comparison by.
  if (x > gating.limit && !isinf(x)) x = gating.limit;
  if (FUNCTION == 0) return x * sigmoid(gating.sharpness * x);
  if (FUNCTION == 1) return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x));
  return x < 0 && !isinf(x) ? 0 : x * x;
}

float gated(uint row, uint column) {
  const bool apart = is_given(gating.ups);
  const uint place = row * gating.input_stride + (apart ? column : 2 * column);
  float up = apart ? Floats(gating.ups).at[place] : Floats(gating.gates).at[place + 1];
  if (!is_given(gating.gates)) return activated(up * gating.input_scale);
  if (abs(up) > gating.limit && !isinf(up)) up = sign(up) * gating.limit;
  return activated(Floats(gating.gates).at[place]) * (up + gating.up_offset);
}

void main() {
  const uint quad = gl_GlobalInvocationID.x;
  const uint pairs = CountsAt(or_else(gating.counts, gating.target.floats)).are.pairs;
  const uint rows = is_given(gating.counts) ? pairs : gating.rows;
  for (uint row = gl_WorkGroupID.y; row < rows; row += gl_NumWorkGroups.y) {
    vec4 values = vec4(0);
    UNROLLED(i, 4) if (4 * quad + i < gating.width) values[i] = gated(row, 4 * quad + i);
    put(gating.target, row, quad, values, quad / 8 * 32 < gating.width);
  }
}
