// NEON with the dot product extension. scalar.h says what each operation means.
#pragma once

#include <arm_neon.h>

#define MOE_LANES 4
#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kBlockTokens = 4;
inline constexpr int kFloatTokens = 8;
inline constexpr int kAttentionQueries = 3;

inline F32 fma(F32 a, F32 b, F32 c) {
  return as<F32>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}

inline U32 load_u8(const void* address) {
  return as<U32>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(address))))));
}
inline U32 load_u16(const void* address) { return as<U32>(vmovl_u16(load<uint16x4_t>(address))); }
inline void store_i8(void* address, I32 values) {
  const int16x4_t words = vqmovn_s32(as<int32x4_t>(values));
  store(address, vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(words, words))), 0));
}
inline F32 load_f16(const void* address) {
  return as<F32>(vcvt_f32_f16(load<float16x4_t>(address)));
}
inline F32 widen_f16(U32 values, int half) {
  const auto both = as<float16x8_t>(values);
  return as<F32>(half == 0 ? vcvt_f32_f16(vget_low_f16(both)) : vcvt_high_f32_f16(both));
}
inline void store_f16(void* address, F32 values) {
  store(address, vcvt_f16_f32(as<float32x4_t>(values)));
}

inline int32_t sum_lanes(I32 values) { return vaddvq_s32(as<int32x4_t>(values)); }
inline int32_t max_lanes(I32 values) { return vmaxvq_s32(as<int32x4_t>(values)); }

inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  return as<U32>(vqtbl1q_s8(vld1q_s8(table), as<uint8x16_t>(indices & 0x0F0F0F0F)));
}

template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  const auto entry = [&](int lane) { return table[index_at<Index>(words, lane, part)]; };
  return U32{entry(0), entry(1), entry(2), entry(3)};
}

inline constexpr int kSignedBias = 0;
inline U32 for_dot(U32 signed_codes) { return signed_codes; }

inline constexpr bool kDotsAreUnsigned = false;
inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  return as<I32>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(codes), as<int8x16_t>(inputs)));
}

template <int MaxCode, int Steps>
struct Dot {
  I32 total;

  // One load of activations serves four steps.
  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    const int8x16_t inputs = vld1q_s8(activations + Step / 4 * 16);
    total = as<I32>(vdotq_laneq_s32(as<int32x4_t>(total), as<int8x16_t>(codes), inputs, Step % 4));
  }
};

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/gathered_codebooks.h"
