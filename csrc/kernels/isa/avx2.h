// AVX2 with FMA and F16C.
#pragma once

#include "kernels/isa/x86_256.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kSignedBias = 0;
inline U32 for_dot(U32 signed_codes) { return signed_codes; }

inline constexpr bool kDotsAreUnsigned = true;
inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  const __m256i pairs = _mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(inputs));
  return sums + as<I32>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// vpmaddubsw gives 16-bit sums. Narrow codes can stay in 16 bits for several steps before they
// could overflow, which saves most of the widening multiplies.
template <int MaxCode, int Steps>
struct Dot {
  static constexpr int kRun = MaxCode == kSignedCodes ? 1 : 32767 / (2 * 127 * MaxCode);

  I32 total;
  __m256i pairs{};

  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    auto weights = as<__m256i>(codes);
    __m256i inputs = _mm256_set1_epi32(load<int32_t>(activations + 4 * Step));
    if constexpr (MaxCode == kSignedCodes) {
      inputs = _mm256_sign_epi8(inputs, weights);
      weights = _mm256_abs_epi8(weights);
    }
    const __m256i products = _mm256_maddubs_epi16(weights, inputs);
    pairs = Step % kRun == 0 ? products : _mm256_add_epi16(pairs, products);
    // The empty statements keep each sum a chain: regrouped into a tree, it spills registers.
    if constexpr ((Step + 1) % kRun == 0 || Step + 1 == Steps) {
      total += as<I32>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      asm("" : "+x"(total));
    } else {
      asm("" : "+x"(pairs));
    }
  }
};

}  // namespace moe::kernels::MOE_ISA
