// Block formats with evenly spaced codes, and one scale for the whole block.
#pragma once

#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

struct Q2_0 {
  static constexpr char kName[] = "Q2_0";
  static constexpr int kWeights = 64;
  static constexpr Field kFields[] = {{2, 2}, {16, 4}};  // scale, codes
  static constexpr Shape kShape = {.weights = 32, .max_code = 3, .bias = 1};

  static void decode(Block block, auto&& emit) {
    const F32 scale = block.f16(0);
    unroll<2>([&](int index) {
      Group<kShape> group{};
      group.scale = scale;
      unroll<2>([&](int half) {
        // A byte holds four neighbours. Transposed, each of them is in a byte of its own.
        const U32 stored = block.u32(2 + 8 * index + 4 * half);
        const U32 codes = swapped(swapped(stored, 0x00CC00CC, 6), 0x0000F0F0, 12);
        unroll<4>([&](int word) { group.codes[4 * half + word] = byte_bits<2>(codes, 2 * word); });
      });
      emit(index, group);
    });
  }
};

// Q4_0 to Q5_1: a scale, perhaps an offset, perhaps a word of fifth bits, and then nibbles.
// Without an offset, the codes are centred on zero.
template <int Bits, bool HasOffset>
struct Nibbles {
  static constexpr char kName[] = {'Q', '0' + Bits, '_', HasOffset ? '1' : '0', 0};
  static constexpr int kWeights = 32;
  static constexpr int kHeadBytes = HasOffset ? 4 : 2;
  static constexpr Field kFields[] = {{kHeadBytes, 2}, {4 * Bits, 4}};
  static constexpr Shape kShape = {32, (1 << Bits) - 1, HasOffset ? 0 : 1 << (Bits - 1), HasOffset};

  static void decode(Block block, auto&& emit) {
    Group<kShape> group{};
    group.scale = block.f16(0);
    if constexpr (HasOffset) group.offset = block.f16(2);
    unroll<8>([&](int word) {
      group.codes[word] = nibbles(block, kHeadBytes + 4 * (Bits - 4), word);
      if constexpr (Bits == 5) {
        // The product lays copies of four bits seven apart, which puts one on each byte's bit 4.
        group.codes[word] |=
            times(lane_bits<4>(block.u32(kHeadBytes), 4 * word), 0x02040810) & 0x10101010;
      }
    });
    emit(0, group);
  }
};

using Q4_0 = Nibbles<4, false>;
using Q4_1 = Nibbles<4, true>;
using Q5_0 = Nibbles<5, false>;
using Q5_1 = Nibbles<5, true>;

inline Group<signed_shape(32)> signed_bytes(Block block, int offset, F32 scale) {
  Group<signed_shape(32)> group{};
  group.scale = scale;
  unroll<8>([&](int word) { group.codes[word] = for_dot(block.u32(offset + 4 * word)); });
  return group;
}

struct Q8_0 {
  static constexpr char kName[] = "Q8_0";
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{2, 2}, {32, 4}};  // scale, codes
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) { emit(0, signed_bytes(block, 2, block.f16(0))); }
};

struct Q8_K {
  static constexpr char kName[] = "Q8_K";
  static constexpr int kWeights = 256;
  static constexpr Field kFields[] = {{4, 4}, {256, 4}, {32, 4}};  // scale, codes, unused sums
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) {
    for (int index = 0; index < 8; ++index) {
      emit(index, signed_bytes(block, 4 + 32 * index, block.f32(0)));
    }
  }
};

// Q4_0 with a scale in bfloat16 or in float32, which float16 cannot hold.
template <int ScaleBytes>
struct Int4 {
  static constexpr char kName[] = {'I', 'N', 'T', '4', ScaleBytes == 2 ? '\0' : '_',
                                   'F', '3', '2', 0};
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{ScaleBytes, ScaleBytes}, {16, 4}};
  static constexpr Shape kShape = Q4_0::kShape;

  static void decode(Block block, auto&& emit) {
    Group<kShape> group{};
    group.scale = as<F32>(ScaleBytes == 2 ? block.u16(0) << 16 : block.u32(0));
    unroll<8>([&](int word) { group.codes[word] = nibbles(block, ScaleBytes, word); });
    emit(0, group);
  }
};

// The codes of a matrix that has one scale for each row.
struct Int8 {
  static constexpr char kName[] = "INT8";
  static constexpr int kWeights = 32;
  static constexpr Field kFields[] = {{32, 4}};
  static constexpr Shape kShape = signed_shape(32);

  static void decode(Block block, auto&& emit) { emit(0, signed_bytes(block, 0, splat(1.0F))); }
};

}  // namespace moe::kernels::MOE_ISA
