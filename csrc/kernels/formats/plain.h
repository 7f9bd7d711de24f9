// Block formats with one scale for the whole block.
#pragma once

#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

struct Q8_0 {
  static constexpr char kName[] = "Q8_0";
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{2, 2}, {32, 4}};  // scale, codes
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) {
    Group<kShape> group{};
    group.scale = block.f16(0);
    unroll<8>([&](int word) { group.codes[word] = for_dot(block.u32(2 + 4 * word)); });
    emit(0, group);
  }
};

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

}  // namespace moe::kernels::MOE_ISA
