// AVX2 with FMA and F16C. scalar.h says what each operation means.
#pragma once

#include <immintrin.h>

#define MOE_LANES 8
#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kBlockTokens = 4;
inline constexpr int kFloatTokens = 6;
inline constexpr int kAttentionQueries = 3;

inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

inline U32 load_u8(const void* address) {
  return as<U32>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(address))));
}
inline U32 load_u16(const void* address) {
  return as<U32>(_mm256_cvtepu16_epi32(load<__m128i>(address)));
}
inline F32 load_f16(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }
inline void store_f16(void* address, F32 values) {
  store(address, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

inline __m128i low_half(I32 values) { return _mm256_castsi256_si128(as<__m256i>(values)); }
inline __m128i high_half(I32 values) { return _mm256_extracti128_si256(as<__m256i>(values), 1); }

inline void store_i8(void* address, I32 values) {
  const __m128i words = _mm_packs_epi32(low_half(values), high_half(values));
  _mm_storel_epi64(static_cast<__m128i*>(address), _mm_packs_epi16(words, words));
}

template <class Combine>
inline int32_t fold_lanes(I32 values, Combine combine) {
  __m128i folded = combine(low_half(values), high_half(values));
  folded = combine(folded, _mm_shuffle_epi32(folded, 0x4E));
  return _mm_cvtsi128_si32(combine(folded, _mm_shuffle_epi32(folded, 0xB1)));
}
inline int32_t sum_lanes(I32 values) {
  return fold_lanes(values, [](__m128i a, __m128i b) { return _mm_add_epi32(a, b); });
}
inline int32_t max_lanes(I32 values) {
  return fold_lanes(values, [](__m128i a, __m128i b) { return _mm_max_epi32(a, b); });
}

inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return as<U32>(_mm256_shuffle_epi8(both, as<__m256i>(indices)));
}

// Plain loads: vpgatherdd made whole products 1.6 times slower on Zen 3.
template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  const auto entry = [&](int lane) {
    return load<int32_t>(table + index_at<Index>(words, lane, part));
  };
  const auto four = [&](int first) {
    __m128i entries = _mm_cvtsi32_si128(entry(first));
    entries = _mm_insert_epi32(entries, entry(first + 1), 1);
    entries = _mm_insert_epi32(entries, entry(first + 2), 2);
    return _mm_insert_epi32(entries, entry(first + 3), 3);
  };
  return as<U32>(_mm256_set_m128i(four(4), four(0)));
}

inline constexpr int kSignedBias = 0;
inline U32 for_dot(U32 signed_codes) { return signed_codes; }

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
