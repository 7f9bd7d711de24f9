#version 460
// Sums a mixture: the shared Expert, the Experts that ran here, and the host's sum of the others.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { CombineArguments mixture; };

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint quad = gl_GlobalInvocationID.x;
  if (4 * quad >= mixture.width) return;
  const uint place = row * mixture.stride / 4 + quad;
  vec4 sum = is_given(mixture.shared_outputs) ? Quads(mixture.shared_outputs).at[place] : vec4(0);
  Floats gates = Floats(or_else(mixture.shared_gates, mixture.pairs));
  const float gate = gates.at[row * mixture.gate_stride];
  if (is_given(mixture.shared_gates)) sum *= sigmoid(gate);
  for (uint number = row * mixture.top_k; number < (row + 1) * mixture.top_k; ++number) {
    const Pair pair = Pairs(mixture.pairs).at[number];
    if (pair.is_on_device == 0) continue;
    sum += pair.weight * Quads(mixture.pair_outputs).at[number * (mixture.stride / 4) + quad];
  }
  if (is_given(mixture.host_sums)) sum += Quads(mixture.host_sums).at[place];
  Quads(mixture.outputs).at[place] = sum;
}
