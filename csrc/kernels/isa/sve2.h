// SVE2 at 128 bits, the width of nearly every CPU that has it. Beyond NEON it brings gathers and
// loads that widen. scalar.h says what each operation means.
#pragma once

#include <arm_sve.h>

#define MOE_LANES 4
#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kBlockTokens = 4;
inline constexpr int kFloatTokens = 8;
inline constexpr int kAttentionQueries = 3;

// Only these sized forms of the SVE types can be cast to and from ours.
using SveF32 = svfloat32_t __attribute__((arm_sve_vector_bits(128)));
using SveI32 = svint32_t __attribute__((arm_sve_vector_bits(128)));
using SveU32 = svuint32_t __attribute__((arm_sve_vector_bits(128)));
using SveI8 = svint8_t __attribute__((arm_sve_vector_bits(128)));
using SveU8 = svuint8_t __attribute__((arm_sve_vector_bits(128)));

inline svbool_t all() { return svptrue_b8(); }

inline F32 fma(F32 a, F32 b, F32 c) {
  return as<F32, SveF32>(svmla_f32_x(all(), as<SveF32>(c), as<SveF32>(a), as<SveF32>(b)));
}

inline U32 load_u8(const void* address) {
  return as<U32, SveU32>(svld1ub_u32(all(), static_cast<const uint8_t*>(address)));
}
inline U32 load_u16(const void* address) {
  return as<U32, SveU32>(svld1uh_u32(all(), static_cast<const uint16_t*>(address)));
}
inline void store_i8(void* address, I32 values) {
  svst1b_s32(all(), static_cast<int8_t*>(address), as<SveI32>(values));
}
inline F32 widen_low_halves(svuint32_t lanes) {
  return as<F32, SveF32>(svcvt_f32_f16_x(all(), svreinterpret_f16_u32(lanes)));
}
inline F32 load_f16(const void* address) { return widen_low_halves(as<SveU32>(load_u16(address))); }
inline F32 widen_f16(U32 values, int half) {
  const svuint16_t halves = svreinterpret_u16_u32(as<SveU32>(values));
  return widen_low_halves(half == 0 ? svunpklo_u32(halves) : svunpkhi_u32(halves));
}
inline void store_f16(void* address, F32 values) {
  const svuint32_t halves = svreinterpret_u32_f16(svcvt_f16_f32_x(all(), as<SveF32>(values)));
  svst1h_u32(all(), static_cast<uint16_t*>(address), halves);
}

inline int32_t sum_lanes(I32 values) {
  return static_cast<int32_t>(svaddv_s32(all(), as<SveI32>(values)));
}
inline int32_t max_lanes(I32 values) { return svmaxv_s32(all(), as<SveI32>(values)); }

inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  return as<U32, SveI8>(svtbl_s8(svld1_s8(all(), table), as<SveU8>(indices & 0x0F0F0F0F)));
}

template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  const U32 indices = load<U32>(words) >> (8 * sizeof(Index) * part) & static_cast<Index>(-1);
  return as<U32, SveU32>(svld1_gather_u32index_u32(all(), table, as<SveU32>(indices)));
}

inline constexpr int kSignedBias = 0;
inline U32 for_dot(U32 signed_codes) { return signed_codes; }

inline constexpr bool kDotsAreUnsigned = false;
inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  return as<I32, SveI32>(svdot_s32(as<SveI32>(sums), as<SveI8>(codes), as<SveI8>(inputs)));
}

template <int MaxCode, int Steps>
struct Dot {
  I32 total;

  // One load of activations serves four steps.
  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    const auto inputs = load<SveI8>(activations + Step / 4 * 16);
    total = as<I32, SveI32>(svdot_lane_s32(as<SveI32>(total), as<SveI8>(codes), inputs, Step % 4));
  }
};

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/gathered_codebooks.h"
