// AVX-512 and AVX-VNNI on a CPU with only AVX2: SIMDe, and the intrinsics that its version 0.7
// lacks, each made of the same instruction at half the width. MOE_EMULATE includes this first.
#pragma once

#pragma GCC system_header

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <algorithm>
#include <cstring>
#include <numeric>

namespace moe::shim {

template <class Whole, class Half>
inline Whole joined(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
inline Half half(Whole whole, int index) {
  Half part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + index * sizeof part, sizeof part);
  return part;
}

template <class Whole, class Half, class Source, class Operation>
inline Whole by_halves(Source source, Operation operation) {
  return joined<Whole>(operation(half<Half>(source, 0)), operation(half<Half>(source, 1)));
}

template <class Combine>
inline int32_t reduce(simde__m512i values, Combine combine) {
  int32_t lanes[16];
  std::memcpy(lanes, &values, sizeof lanes);
  return std::accumulate(lanes + 1, lanes + 16, lanes[0], combine);
}

// Inlined into every unrolled loop, the longer emulations would take minutes to compile.
template <auto Operation, class... Operands>
[[gnu::noinline]] static auto called(Operands... operands) {
  return Operation(operands...);
}

}  // namespace moe::shim

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 moe::shim::called<simde_mm256_dpbusd_epi32>
#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 moe::shim::called<simde_mm512_dpbusd_epi32>
#undef _mm512_mask2_permutex2var_epi8
#define _mm512_mask2_permutex2var_epi8 moe::shim::called<simde_mm512_mask2_permutex2var_epi8>
#undef _knot_mask64
#define _knot_mask64(mask) (~(mask))
#undef _mm512_multishift_epi64_epi8
#define _mm512_multishift_epi64_epi8 moe::shim::called<simde_mm512_multishift_epi64_epi8>
#undef _mm512_mask_blend_epi8
#define _mm512_mask_blend_epi8 moe::shim::called<simde_mm512_mask_blend_epi8>
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(bytes)            \
  moe::shim::by_halves<simde__m512i, int64_t>( \
      bytes, [](int64_t eight) { return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(eight)); })
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(words)                 \
  moe::shim::by_halves<simde__m512i, __m128i>(words, \
                                              [](__m128i x) { return _mm256_cvtepu16_epi32(x); })
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(halves) \
  moe::shim::by_halves<simde__m512, __m128i>(halves, [](__m128i x) { return _mm256_cvtph_ps(x); })
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtps_ph(all, values, rounding) \
  moe::shim::by_halves<__m256i, __m256>(values,      \
                                        [](__m256 x) { return _mm256_cvtps_ph(x, rounding); })
#undef _mm512_reduce_add_epi32
#define _mm512_reduce_add_epi32(values) moe::shim::reduce(values, std::plus<>())
#undef _mm512_reduce_max_epi32
#define _mm512_reduce_max_epi32(values) \
  moe::shim::reduce(values, [](int32_t a, int32_t b) { return std::max(a, b); })
