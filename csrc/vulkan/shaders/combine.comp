#version 460
// Sums the device's part of a mixture, so that one row for each token goes back to the host.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { CombineArguments mixture; };
layout(buffer_reference, buffer_reference_align = 8) buffer Terms { Term at[]; };

void main() {
  const uint i = gl_GlobalInvocationID.x;
  if (i >= mixture.width) return;
  EACH_ROW(row, mixture.count) {
    float sum = 0;
    if (is_given(mixture.shared_outputs)) {
      sum = Floats(mixture.shared_outputs).at[row * mixture.stride + i];
    }
    if (is_given(mixture.shared_gates)) {
      sum *= sigmoid(Floats(mixture.shared_gates).at[row * mixture.gate_stride]);
    }
    for (uint k = 0; k < mixture.top_k; ++k) {
      const Term term = Terms(mixture.terms).at[row * mixture.top_k + k];
      if (term.slot == kNoSlot) continue;
      sum += term.weight * Floats(mixture.slots).at[term.slot * mixture.stride + i];
    }
    Floats(mixture.outputs).at[row * mixture.stride + i] = sum;
  }
}
