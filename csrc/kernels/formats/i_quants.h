// The IQ formats of one to three bits, whose weights come four or eight at a time from a codebook.
//
// Each lane has an index of its own, and gathers are slow, so one 32-bit entry holds eight weights:
// the first four in its low nibbles and the rest in its high ones. A nibble is twice the rank of a
// magnitude. Its lowest bit takes the sign, and one table lookup then gives the weight's code.
#pragma once

#include "kernels/formats/codebooks.h"
#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

inline constexpr uint32_t kNibbleOnes = 0x11111111;

// Seven sign bits, each moved to its weight's nibble. The product lays four copies end to end.
inline U32 seven_signs(U32 words, int first) {
  return times(lane_bits<7>(words, first), 0x00204081) & 0x01111111;
}

// The eighth sign is not stored: it makes the count of negative weights even.
inline U32 even_signs(U32 words, int first) {
  const U32 signs = seven_signs(words, first);
  return signs | (times(signs, kNibbleOnes) & 1U << 28);
}

inline U32 eight_signs(U32 words, int first) {
  const U32 last = first <= 21 ? words << (21 - first) : words >> (first - 21);
  return seven_signs(words, first) | (last & 1U << 28);
}

// A block's indices, for formats that keep their low bytes apart from their `HighBits` other bits.
// They are all put together first, because a gather stalls on an index that was just stored.
template <int Fours, int HighBits, int HighStride = HighBits>
struct SplitIndices {
  U32 pairs[Fours][2];

  void set(int four, U32 low_bytes, U32 high) {
    constexpr uint32_t kMask = (1U << HighBits) - 1;
    unroll<2>([&](int odd) {
      pairs[four][odd] = (low_bytes >> 8 * odd & 0x00FF00FF) |
                         (high << (8 - odd * HighStride) & kMask << 8) |
                         (high << (24 - (2 + odd) * HighStride) & kMask << 24);
    });
  }

  U32 entries(const uint32_t* codebook, int four, int item) const {
    return gather<uint16_t>(codebook, &pairs[four][item % 2], item / 2);
  }
};

// All ones in the nibbles' lowest bits if this bit is set.
inline U32 shared_sign(U32 words, int bit) {
  return as<U32>(as<I32>(words << (31 - bit)) >> 31) & kNibbleOnes;
}

template <Shape S>
inline void set_octet(Group<S>& group, int octet, const int8_t (&codes)[16], U32 entries) {
  group.codes[2 * octet] = lookup(codes, byte_bits<4>(entries, 0));
  group.codes[2 * octet + 1] = lookup(codes, byte_bits<4>(entries, 4));
}

// The small scales of these formats all mean 2n + 1.
template <int Bits>
inline F32 odd_scale(F32 factor, U32 words, int first) {
  return factor * to_float(lane_bits<Bits>(words, first) << 1 | 1);
}

// Weights are -1, 0 or 1, plus or minus an eighth; codes count in eighths.
inline constexpr int8_t kIq1Codes[16] = {9, 7, 17, 15, 25, 23};
// 64 plus or minus 8, 25 or 43.
inline constexpr int8_t kIq2Codes[16] = {72, 56, 89, 39, 107, 21};

struct IQ1_S {
  static constexpr char kName[] = "IQ1_S";
  static constexpr int kWeights = 256;
  // factor; low index bits; for each group, high index bits, a scale and the eighth's sign
  static constexpr Field kFields[] = {{2, 2}, {32, 4}, {16, 2}};
  static constexpr Shape kShape = {.weights = 32, .max_code = 25, .bias = 16};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    SplitIndices<8, 3> indices;
    for (int i = 0; i < 8; ++i) indices.set(i, block.u32(2 + 4 * i), block.u16(34 + 2 * i));
    for (int index = 0; index < 8; ++index) {
      const U32 rest = block.u16(34 + 2 * index);
      Group<kShape> group{};
      group.scale = odd_scale<3>(factor, rest, 12);
      unroll<4>([&](int octet) {
        const U32 entries = indices.entries(codebooks::kIQ1_S, index, octet);
        set_octet(group, octet, kIq1Codes, entries | shared_sign(rest, 15));
      });
      emit(index, group);
    }
  }
};

struct IQ1_M {
  static constexpr char kName[] = "IQ1_M";
  static constexpr int kWeights = 256;
  // low index bits; for each octet, high index bits and the eighth's sign; scales
  static constexpr Field kFields[] = {{32, 4}, {16, 2}, {8, 2}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 25, .bias = 16};

  // The float16 factor is spread over the top nibbles of the four words of scales.
  static F32 factor_of(Block block) {
    U32 bits{};
    unroll<4>([&](int word) { bits |= block.u16(48 + 2 * word) >> 12 << 4 * word; });
    uint16_t halves[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) halves[lane] = static_cast<uint16_t>(bits[lane]);
    return load_f16(halves);
  }

  static void decode(Block block, auto&& emit) {
    const F32 factor = factor_of(block) * 0.125F;
    SplitIndices<8, 3, 4> indices;
    for (int i = 0; i < 8; ++i) indices.set(i, block.u32(4 * i), block.u16(32 + 2 * i));
    for (int pair = 0; pair < 8; ++pair) {
      const U32 scales = block.u16(48 + pair / 2 * 2) >> (pair % 2 * 6);
      unroll<2>([&](int index) {
        Group<kShape> group{};
        group.scale = odd_scale<3>(factor, scales, 3 * index);
        unroll<2>([&](int half) {
          const int octet = 2 * index + half;
          const U32 signs = shared_sign(block.u16(32 + 2 * pair), 4 * octet + 3);
          set_octet(group, half, kIq1Codes,
                    indices.entries(codebooks::kIQ1_S, pair, octet) | signs);
        });
        emit(2 * pair + index, group);
      });
    }
  }
};

struct IQ2_XXS {
  static constexpr char kName[] = "IQ2_XXS";
  static constexpr int kWeights = 256;
  // factor; for each group, a word of indices and a word of signs and scale
  static constexpr Field kFields[] = {{2, 2}, {64, 4}};
  static constexpr Shape kShape = {.weights = 32, .max_code = 107, .bias = 64};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    for (int index = 0; index < 8; ++index) {
      const U32 rest = block.u32(6 + 8 * index);
      Group<kShape> group{};
      group.scale = odd_scale<4>(factor, rest, 28);
      unroll<4>([&](int octet) {
        const U32 entries = gather<uint8_t>(codebooks::kIQ2_XXS, block.at(2 + 8 * index), octet);
        set_octet(group, octet, kIq2Codes, entries | even_signs(rest, 7 * octet));
      });
      emit(index, group);
    }
  }
};

struct IQ2_XS {
  static constexpr char kName[] = "IQ2_XS";
  static constexpr int kWeights = 256;
  // factor; for each octet, nine bits of index and seven signs; scales
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {8, 1}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 107, .bias = 64};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    U32 indices[16];
    for (int i = 0; i < 16; ++i) indices[i] = block.u32(2 + 4 * i) & 0x01FF01FF;
    for (int pair = 0; pair < 8; ++pair) {
      unroll<2>([&](int index) {
        const U32 octets = block.u32(2 + 8 * pair + 4 * index);
        Group<kShape> group{};
        group.scale = odd_scale<4>(factor, block.u8(66 + pair), 4 * index);
        unroll<2>([&](int octet) {
          const U32 entries =
              gather<uint16_t>(codebooks::kIQ2_XS, &indices[2 * pair + index], octet);
          set_octet(group, octet, kIq2Codes, entries | even_signs(octets, 16 * octet + 9));
        });
        emit(2 * pair + index, group);
      });
    }
  }
};

struct IQ2_S {
  static constexpr char kName[] = "IQ2_S";
  static constexpr int kWeights = 256;
  // factor, low index bits, signs, high index bits, scales
  static constexpr Field kFields[] = {{2, 2}, {32, 4}, {32, 4}, {8, 1}, {8, 1}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 107, .bias = 64};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    SplitIndices<8, 2> indices;
    for (int i = 0; i < 8; ++i) indices.set(i, block.u32(2 + 4 * i), block.u8(66 + i));
    for (int pair = 0; pair < 8; ++pair) {
      unroll<2>([&](int index) {
        Group<kShape> group{};
        group.scale = odd_scale<4>(factor, block.u8(74 + pair), 4 * index);
        unroll<2>([&](int half) {
          const int octet = 2 * index + half;
          const U32 signs = eight_signs(block.u32(34 + 4 * pair), 8 * octet);
          set_octet(group, half, kIq2Codes,
                    indices.entries(codebooks::kIQ2_S, pair, octet) | signs);
        });
        emit(2 * pair + index, group);
      });
    }
  }
};

struct IQ3_XXS {
  static constexpr char kName[] = "IQ3_XXS";
  static constexpr int kWeights = 256;
  // factor; an index for each four weights; for each group, a word of signs and scale
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {32, 4}};
  // Magnitudes are 4 to 52 in steps of 8, then 62; codes count in twos.
  static constexpr Shape kShape = {.weights = 32, .max_code = 63, .bias = 32};
  static constexpr int8_t kCodes[16] = {34, 30, 38, 26, 42, 22, 46, 18,
                                        50, 14, 54, 10, 58, 6,  63, 1};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.5F;
    for (int index = 0; index < 8; ++index) {
      const U32 rest = block.u32(66 + 4 * index);
      Group<kShape> group{};
      group.scale = odd_scale<4>(factor, rest, 28);
      unroll<4>([&](int octet) {
        const uint8_t* indices = block.at(2 + 8 * index + octet / 2 * 4);
        const auto four = [&](int byte) {
          return gather<uint8_t>(codebooks::kIQ3_XXS, indices, octet % 2 * 2 + byte);
        };
        set_octet(group, octet, kCodes, four(0) | four(1) << 4 | even_signs(rest, 7 * octet));
      });
      emit(index, group);
    }
  }
};

struct IQ3_S {
  static constexpr char kName[] = "IQ3_S";
  static constexpr int kWeights = 256;
  // factor, low index bits, high index bits, signs, scales
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {8, 1}, {32, 4}, {4, 4}};
  // Magnitudes are the odd numbers to 15.
  static constexpr Shape kShape = {.weights = 32, .max_code = 31, .bias = 16};
  static constexpr int8_t kCodes[16] = {17, 15, 19, 13, 21, 11, 23, 9, 25, 7, 27, 5, 29, 3, 31, 1};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0);
    SplitIndices<16, 1> indices;
    for (int i = 0; i < 8; ++i) {
      indices.set(2 * i, block.u32(2 + 8 * i), block.u8(66 + i));
      indices.set(2 * i + 1, block.u32(6 + 8 * i), block.u8(66 + i) >> 4);
    }
    for (int index = 0; index < 8; ++index) {
      Group<kShape> group{};
      group.scale = odd_scale<4>(factor, block.u32(106), 4 * index);
      unroll<4>([&](int octet) {
        const auto four = [&](int word) {
          return indices.entries(codebooks::kIQ3_S, 2 * index + word / 4, word % 4);
        };
        const U32 signs = eight_signs(block.u32(74 + 4 * index), 8 * octet);
        set_octet(group, octet, kCodes, four(2 * octet) | four(2 * octet + 1) << 4 | signs);
      });
      emit(index, group);
    }
  }
};

}  // namespace moe::kernels::MOE_ISA
