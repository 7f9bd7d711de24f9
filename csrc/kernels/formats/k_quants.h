// The K formats: blocks of 256 weights whose groups have small integer scales of their own.
#pragma once

#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

// The low two bits of Q2_K and Q3_K, for one of the eight groups in half a block.
inline U32 crumbs(Block block, int offset, int index, int word) {
  return byte_bits<2>(block.u32(offset + index % 2 * 16 + 4 * word), index / 2 * 2);
}

struct Q2_K {
  static constexpr char kName[] = "Q2_K";
  static constexpr int kWeights = 256;
  // a scale and a minimum for each group, codes, factors
  static constexpr Field kFields[] = {{16, 4}, {64, 4}, {4, 2}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 3, .has_offset = true};

  static void decode(Block block, auto&& emit) {
    const F32 scale_factor = block.f16(80);
    const F32 offset_factor = -block.f16(82);
    for (int half = 0; half < 2; ++half) {
      unroll<8>([&](int index) {
        const U32 scales = block.u32(8 * half + index / 4 * 4);
        Group<kShape> group{};
        group.scale = scale_factor * to_float(lane_bits<4>(scales, index % 4 * 8));
        group.offset = offset_factor * to_float(lane_bits<4>(scales, index % 4 * 8 + 4));
        unroll<4>(
            [&](int word) { group.codes[word] = crumbs(block, 16 + 32 * half, index, word); });
        emit(8 * half + index, group);
      });
    }
  }
};

struct Q3_K {
  static constexpr char kName[] = "Q3_K";
  static constexpr int kWeights = 256;
  // high bits, low two bits, six-bit scales, factor
  static constexpr Field kFields[] = {{32, 4}, {64, 4}, {12, 4}, {2, 2}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 7, .bias = 4};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(108);
    unroll<16>([&](int index) {
      const int four = index / 4;
      const U32 scales = byte_bits<4>(block.u32(96 + four % 2 * 4), four / 2 * 4) |
                         moved_bits<2>(block.u32(104), 2 * four, 4);
      Group<kShape> group{};
      group.scale = factor * to_float(lane_bits<8>(scales, index % 4 * 8) - 32);
      unroll<4>([&](int word) {
        group.codes[word] = crumbs(block, 32 + index / 8 * 32, index % 8, word) |
                            moved_bits<1>(block.u32(index % 2 * 16 + 4 * word), index / 2, 2);
      });
      emit(index, group);
    });
  }
};

// The first 16 bytes of Q4_K and Q5_K: two float16 factors, then a six-bit scale and a six-bit
// minimum for each of eight groups. The last four groups borrow the top bits of the first four.
struct PackedScales {
  F32 scale_factor;
  F32 offset_factor;
  U32 scales[2];
  U32 minimums[2];

  explicit PackedScales(Block block) : scale_factor(block.f16(0)), offset_factor(-block.f16(2)) {
    const U32 first = block.u32(4);
    const U32 second = block.u32(8);
    const U32 shared = block.u32(12);
    scales[0] = byte_bits<6>(first, 0);
    minimums[0] = byte_bits<6>(second, 0);
    scales[1] = byte_bits<4>(shared, 0) | byte_bits<2>(first, 6) << 4;
    minimums[1] = byte_bits<4>(shared, 4) | byte_bits<2>(second, 6) << 4;
  }

  template <Shape S>
  void apply(int index, Group<S>& group) const {
    group.scale = scale_factor * unsigned_byte(scales[index / 4], index % 4);
    group.offset = offset_factor * unsigned_byte(minimums[index / 4], index % 4);
  }
};

struct Q4_K {
  static constexpr char kName[] = "Q4_K";
  static constexpr int kWeights = 256;
  static constexpr Field kFields[] = {{4, 2}, {12, 4}, {128, 4}};  // factors, scales, codes
  static constexpr Shape kShape = {.weights = 32, .max_code = 15, .has_offset = true};

  static void decode(Block block, auto&& emit) {
    const PackedScales scales(block);
    for (int pair = 0; pair < 4; ++pair) {
      unroll<2>([&](int nibble) {
        Group<kShape> group{};
        scales.apply(2 * pair + nibble, group);
        unroll<8>([&](int word) {
          group.codes[word] = byte_bits<4>(block.u32(16 + 32 * pair + 4 * word), 4 * nibble);
        });
        emit(2 * pair + nibble, group);
      });
    }
  }
};

struct Q5_K {
  static constexpr char kName[] = "Q5_K";
  static constexpr int kWeights = 256;
  // factors, scales, fifth bits, low four bits
  static constexpr Field kFields[] = {{4, 2}, {12, 4}, {32, 4}, {128, 4}};
  static constexpr Shape kShape = {.weights = 32, .max_code = 31, .has_offset = true};

  static void decode(Block block, auto&& emit) {
    const PackedScales scales(block);
    for (int pair = 0; pair < 4; ++pair) {
      unroll<2>([&](int nibble) {
        Group<kShape> group{};
        scales.apply(2 * pair + nibble, group);
        unroll<8>([&](int word) {
          const U32 low = block.u32(48 + 32 * pair + 4 * word);
          const U32 high = block.u32(16 + 4 * word) >> 2 * pair;
          group.codes[word] = byte_bits<4>(low, 4 * nibble) | moved_bits<1>(high, nibble, 4);
        });
        emit(2 * pair + nibble, group);
      });
    }
  }
};

struct Q6_K {
  static constexpr char kName[] = "Q6_K";
  static constexpr int kWeights = 256;
  // low four bits, high two bits, scales, factor
  static constexpr Field kFields[] = {{128, 4}, {64, 4}, {16, 4}, {2, 2}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 63, .bias = 32};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(208);
    for (int half = 0; half < 2; ++half) {
      unroll<8>([&](int index) {
        const int quarter = index / 2;
        Group<kShape> group{};
        group.scale = factor * signed_byte(block.u32(192 + 8 * half + index / 4 * 4), index % 4);
        unroll<4>([&](int word) {
          const int at = index % 2 * 16 + 4 * word;
          const U32 low = block.u32(64 * half + quarter % 2 * 32 + at);
          const U32 high = block.u32(128 + 32 * half + at);
          group.codes[word] =
              byte_bits<4>(low, quarter / 2 * 4) | moved_bits<2>(high, 2 * quarter, 4);
        });
        emit(8 * half + index, group);
      });
    }
  }
};

}  // namespace moe::kernels::MOE_ISA
