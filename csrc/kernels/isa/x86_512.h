// What AVX-512 has with or without VBMI. scalar.h says what each operation means.
#pragma once

// GCC 12 mistakes the deliberately undefined operands in its own header for bugs.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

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
inline F32 widen_f16(U32 values, int half) {
  return _mm512_cvtph_ps(half == 0 ? _mm512_castsi512_si256(as<__m512i>(values))
                                   : _mm512_extracti64x4_epi64(as<__m512i>(values), 1));
}
inline void store_f16(void* address, F32 values) {
  store(address, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

inline int32_t sum_lanes(I32 values) { return _mm512_reduce_add_epi32(as<__m512i>(values)); }
inline int32_t max_lanes(I32 values) { return _mm512_reduce_max_epi32(as<__m512i>(values)); }

inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  const __m512i repeated = _mm512_broadcast_i32x4(load<__m128i>(table));
  return as<U32>(_mm512_shuffle_epi8(repeated, as<__m512i>(indices)));
}

inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  return as<I32>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(codes), as<__m512i>(inputs)));
}

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/x86_vnni.h"
