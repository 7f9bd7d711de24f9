// What AVX2 and AVX-VNNI share. scalar.h says what each operation means.
#pragma once

#include <immintrin.h>

#define MOE_LANES 8
#include "kernels/isa/x86_gather.h"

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

inline F32 widen_f16(U32 values, int half) {
  return _mm256_cvtph_ps(half == 0 ? low_half(as<I32>(values)) : high_half(as<I32>(values)));
}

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

template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  return as<U32>(gather_eight<Index>(table, words, part));
}

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/gathered_codebooks.h"
