// AVX-512 F, BW, DQ and VL with VNNI. scalar.h says what each operation means.
#pragma once

#ifdef MOE_EMULATE_AVX512
#include MOE_EMULATE_AVX512
#else
// GCC 12 mistakes the deliberately undefined operands in its own header for bugs.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define MOE_LANES 16
#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kBlockTokens = 6;
inline constexpr int kFloatTokens = 8;
inline constexpr int kAttentionQueries = 8;

inline F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

inline U32 load_u8(const void* address) {
  return as<U32>(_mm512_cvtepu8_epi32(load<__m128i>(address)));
}
inline U32 load_u16(const void* address) {
  return as<U32>(_mm512_cvtepu16_epi32(load<__m256i>(address)));
}
inline void store_i8(void* address, I32 values) {
  store(address, _mm512_cvtsepi32_epi8(as<__m512i>(values)));
}
inline F32 load_f16(const void* address) { return _mm512_cvtph_ps(load<__m256i>(address)); }
inline void store_f16(void* address, F32 values) {
  store(address, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

inline int32_t sum_lanes(I32 values) { return _mm512_reduce_add_epi32(as<__m512i>(values)); }
inline int32_t max_lanes(I32 values) { return _mm512_reduce_max_epi32(as<__m512i>(values)); }

inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  const __m512i repeated = _mm512_broadcast_i32x4(load<__m128i>(table));
  return as<U32>(_mm512_shuffle_epi8(repeated, as<__m512i>(indices)));
}

template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  const U32 indices = indices_at<Index>(words, part);
  return as<U32>(_mm512_i32gather_epi32(as<__m512i>(indices), table, 4));
}

// vpdpbusd wants unsigned weights.
inline constexpr int kSignedBias = 128;
inline U32 for_dot(U32 signed_codes) { return signed_codes ^ 0x80808080; }

template <int MaxCode, int Steps>
struct Dot {
  I32 total;

  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    const __m512i inputs = _mm512_set1_epi32(load<int32_t>(activations + 4 * Step));
    total = as<I32>(_mm512_dpbusd_epi32(as<__m512i>(total), as<__m512i>(codes), inputs));
  }
};

}  // namespace moe::kernels::MOE_ISA
