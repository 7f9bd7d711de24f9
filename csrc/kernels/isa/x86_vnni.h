// Sums of products by vpdpbusd, at any width, for an instruction set that has defined `add_dots`.
#pragma once

#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

// The instruction wants unsigned weights.
inline constexpr bool kDotsAreUnsigned = true;
inline constexpr int kSignedBias = 128;
inline U32 for_dot(U32 signed_codes) { return signed_codes ^ 0x80808080; }

template <int MaxCode, int Steps>
struct Dot {
  I32 total;

  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    total = add_dots(total, codes, load<int32_t>(activations + 4 * Step) + I32{});
  }
};

}  // namespace moe::kernels::MOE_ISA
