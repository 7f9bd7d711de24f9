// Four-bit formats whose codes stand for unevenly spaced values.
#pragma once

#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

// E2M1 values are doubled to make them integers, so the scale is half the block's power of two.
struct Mxfp4 {
  static constexpr char kName[] = "MXFP4";
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{1, 1}, {16, 4}};  // exponent, codes
  static constexpr Shape kShape = {.weights = 32, .max_code = 28, .bias = 16};
  static constexpr int8_t kCodes[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                        16, 15, 14, 13, 12, 10, 8,  4};

  // E8M0 has no zero: 0 means 2^-127, a subnormal. 255 means NaN, and comes out infinite.
  static F32 scale(U32 exponent) {
    return as<F32>(exponent == 0 ? U32{} + (1U << 22) : exponent << 23) * 0.5F;
  }

  static void decode(Block block, auto&& emit) {
    Group<kShape> group{};
    group.scale = scale(block.u8(0));
    unroll<8>([&](int word) { group.codes[word] = lookup(kCodes, nibbles(block, 1, word)); });
    emit(0, group);
  }
};

// E2M1 values again, with a scale in unsigned E4M3 for each 16. One more factor, for the whole
// tensor, is applied to the products.
struct Nvfp4 {
  static constexpr char kName[] = "NVFP4";
  static constexpr int kWeights = 64;
  static constexpr Field kFields[] = {{4, 4}, {32, 4}};  // scales, codes
  static constexpr Shape kShape = {.weights = 16, .max_code = 28, .bias = 16};

  // Read as if it were normal, a subnormal x comes out as (x + 2^-6) / 2, which is more than x.
  // The result is halved, as the codes are doubled.
  static F32 scale(U32 bits) {
    const auto normal = as<F32>((bits << 20) + ((127 - 7 - 1) << 23));
    const F32 subnormal = fma(normal, splat(2.0F), splat(-0x1p-7F));
    return subnormal < normal ? subnormal : normal;
  }

  static void decode(Block block, auto&& emit) {
    const U32 scales = block.u32(0);
    unroll<4>([&](int index) {
      Group<kShape> group{};
      group.scale = scale(lane_bits<7>(scales, 8 * index));
      unroll<4>([&](int word) {
        const U32 stored = block.u32(4 + 8 * index + word % 2 * 4);
        group.codes[word] = lookup(Mxfp4::kCodes, byte_bits<4>(stored, word / 2 * 4));
      });
      emit(index, group);
    });
  }
};

inline U32 iq4_codes(Block block, int offset, int word) {
  static constexpr int8_t kValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  return for_dot(lookup(kValues, nibbles(block, offset, word)));
}

struct IQ4_NL {
  static constexpr char kName[] = "IQ4_NL";
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{2, 2}, {16, 4}};  // scale, codes
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) {
    Group<kShape> group{};
    group.scale = block.f16(0);
    unroll<8>([&](int word) { group.codes[word] = iq4_codes(block, 2, word); });
    emit(0, group);
  }
};

struct IQ4_XS {
  static constexpr char kName[] = "IQ4_XS";
  static constexpr int kWeights = 256;
  // factor, the scales' high two bits, their low four bits, codes
  static constexpr Field kFields[] = {{2, 2}, {2, 2}, {4, 4}, {128, 4}};
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0);
    U32 high = block.u16(2) << 4;
    U32 low = block.u32(4);
    for (int index = 0; index < 8; ++index, high >>= 2, low >>= 4) {
      Group<kShape> group{};
      group.scale = factor * to_float(((low & 0x0F) | (high & 0x30)) - 32);
      unroll<8>([&](int word) { group.codes[word] = iq4_codes(block, 8 + 16 * index, word); });
      emit(index, group);
    }
  }
};

}  // namespace moe::kernels::MOE_ISA
