// The IQ formats of one to three bits, whose weights come four or eight at a time from a codebook.
//
// A 32-bit entry has the rank of one weight's magnitude in each nibble that it uses: four weights
// in its low nibbles, and any others in its high ones. The sign goes in the bit above the rank, and
// one table lookup then gives the weight's code.
//
// The 32 signs of a group are recoded at load, so that one shift puts an octet's in place: the
// nibbles follow an entry's, and bit n of each nibble belongs to octet n.
#pragma once

#include "kernels/formats/codebooks.h"
#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

inline constexpr uint32_t kNibbleOnes = 0x11111111;
inline constexpr uint32_t kTopNibble = 0xF0000000;

// From a byte for each octet, with a bit for each of its weights.
inline U32 by_nibble(U32 bytes) { return swapped(swapped(bytes, 0x0000CCCC, 14), 0x00AA00AA, 7); }

// Some formats leave out each octet's last sign, which makes its count of negative weights even.
// Their seven other nibbles are recoded as running parities, and neighbours then differ by a sign.
inline U32 running_parities(U32 signs, U32 top_nibble) {
  unroll<3>([&](int round) { signs ^= signs << (4 << round); });
  return (signs & ~kTopNibble) | (top_nibble & kTopNibble);
}

inline U32 even_signs(U32 parities) { return (parities & ~kTopNibble) ^ parities << 4; }

// Moves each of a lane's four lowest runs of `Bits` bits to a byte of its own.
template <int Bits>
inline U32 spread(U32 words) {
  constexpr uint32_t kTwo = (1U << 2 * Bits) - 1;
  constexpr uint32_t kOne = ((1U << Bits) - 1) * 0x00010001;
  const U32 halves = (words & kTwo) | (words << (16 - 2 * Bits) & kTwo << 16);
  return (halves & kOne) | (halves << (8 - Bits) & kOne << 8);
}

// The product lays four copies of the nibble seven bits apart.
inline U32 spread_nibble(U32 nibbles) { return times(nibbles, 0x00204081) & 0x01010101; }

// Replaces some words of each row, `stride` bytes apart.
template <int Count = 8>
inline void recode_words(uint8_t* block, int offset, int stride, auto&& recoded) {
  for (int index = 0; index < Count; ++index) {
    uint8_t* words = block + (offset + index * stride) * kLanes;
    store(words, recoded(load<U32>(words)));
  }
}

// A word of seven signs for each octet, and then a scale.
inline U32 recoded_signs_and_scale(U32 words) {
  return running_parities(by_nibble(spread<7>(words)), words);
}

// The small scales of these formats all mean 2n + 1.
template <int Bits>
inline F32 odd_scale(F32 factor, U32 words, int first) {
  const U32 doubled = first == 0 ? words << 1 : words >> (first - 1);
  return factor * to_float((doubled & ((2U << Bits) - 2)) | 1);
}

template <Shape S>
inline void set_octet(Group<S>& group, int octet, const int8_t (&codes)[16], U32 nibbles) {
  group.codes[2 * octet] = lookup(codes, nibbles);
  group.codes[2 * octet + 1] = lookup(codes, nibbles >> 4);
}

// Weights are -1, 0 or 1, plus or minus an eighth; codes count in eighths.
inline constexpr int8_t kIq1Codes[16] = {9, 17, 25, 0, 7, 15, 23};

// The sign of every weight of an entry, if this bit is set.
inline U32 shared_sign(U32 words, int bit) {
  return as<U32>(as<I32>(words << (31 - bit)) >> 31) & kNibbleOnes << 2;
}

struct IQ1_S {
  static constexpr char kName[] = "IQ1_S";
  static constexpr int kWeights = 256;
  // factor; low index bits; for each group, high index bits, a scale and the eighth's sign
  static constexpr Field kFields[] = {{2, 2}, {32, 4}, {16, 2}};
  static constexpr Shape kShape = {.weights = 32, .max_code = 25, .bias = 16};

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    Indices<codebooks::kIQ1_S> indices[8];
    for (int i = 0; i < 8; ++i)
      indices[i].set(block.at(2 + 4 * i), spread<3>(block.u16(34 + 2 * i)));
    for (int index = 0; index < 8; ++index) {
      const Entries entries = indices[index].look_up();
      const U32 rest = block.u16(34 + 2 * index);
      Group<kShape> group{};
      group.scale = odd_scale<3>(factor, rest, 12);
      unroll<4>([&](int octet) {
        set_octet(group, octet, kIq1Codes, entries.items[octet] | shared_sign(rest, 15));
      });
      emit(index, group);
    }
  }
};

struct IQ1_M {
  static constexpr char kName[] = "IQ1_M";
  static constexpr int kWeights = 256;
  // low index bits; for each octet, high index bits and the eighth's sign; scales
  static constexpr Field kFields[] = {{32, 4}, {16, 4}, {8, 2}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 25, .bias = 16};

  // A word has the nibbles of two runs of four octets. Each moves to the byte of its index.
  static void recode(uint8_t* block) {
    recode_words<4>(block, 32, 4, [](U32 words) {
      return swapped(swapped(words, 0x0000FF00, 8), 0x00F000F0, 4);
    });
  }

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
    const auto nibbles = [&](int pair) { return block.u32(32 + pair / 2 * 4) >> pair % 2 * 4; };
    Indices<codebooks::kIQ1_S> indices[8];
    for (int i = 0; i < 8; ++i) indices[i].set(block.at(4 * i), byte_bits<3>(nibbles(i), 0));
    for (int pair = 0; pair < 8; ++pair) {
      const Entries entries = indices[pair].look_up();
      const U32 scales = block.u16(48 + pair / 2 * 2) >> (pair % 2 * 6);
      unroll<2>([&](int index) {
        Group<kShape> group{};
        group.scale = odd_scale<3>(factor, scales, 3 * index);
        unroll<2>([&](int half) {
          const int octet = 2 * index + half;
          const U32 signs = shared_sign(nibbles(pair), 8 * octet + 3);
          set_octet(group, half, kIq1Codes, entries.items[octet] | signs);
        });
        emit(2 * pair + index, group);
      });
    }
  }
};

// 64 plus or minus 8, 25 or 43.
inline constexpr int8_t kIq2Codes[16] = {72, 89, 107, 0, 56, 39, 21};

// Emits 32 weights of an IQ2 format, as the groups from `first` on. `scale` gives each its own.
template <Shape S>
inline void emit_iq2(int first, const Entries& entries, U32 signs, auto&& scale, auto&& emit) {
  constexpr int kOctets = S.weights / 8;
  unroll<4 / kOctets>([&](int index) {
    Group<S> group{};
    group.scale = scale(index);
    unroll<kOctets>([&](int part) {
      const int octet = index * kOctets + part;
      const U32 moved = octet <= 2 ? signs << (2 - octet) : signs >> 1;
      set_octet(group, part, kIq2Codes, entries.items[octet] | (moved & kNibbleOnes << 2));
    });
    emit(first + index, group);
  });
}

struct IQ2_XXS {
  static constexpr char kName[] = "IQ2_XXS";
  static constexpr int kWeights = 256;
  // factor; for each group, a word of indices and a word of signs and scale
  static constexpr Field kFields[] = {{2, 2}, {64, 4}};
  static constexpr Shape kShape = {.weights = 32, .max_code = 107, .bias = 64};

  static void recode(uint8_t* block) { recode_words(block, 6, 8, recoded_signs_and_scale); }

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    Indices<codebooks::kIQ2_XXS> indices[8];
    for (int i = 0; i < 8; ++i) indices[i].set(block.at(2 + 8 * i));
    for (int index = 0; index < 8; ++index) {
      const U32 rest = block.u32(6 + 8 * index);
      const auto scale = [&](int) { return odd_scale<4>(factor, rest, 28); };
      emit_iq2<kShape>(index, indices[index].look_up(), even_signs(rest), scale, emit);
    }
  }
};

struct IQ2_XS {
  static constexpr char kName[] = "IQ2_XS";
  static constexpr int kWeights = 256;
  // factor; for each octet, nine bits of index and seven signs; scales
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {8, 1}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 107, .bias = 64};

  // Four octets become two words as in IQ2_XXS, with the ninth bits in place of its scale.
  static void recode(uint8_t* block) {
    for (int pair = 0; pair < 8; ++pair) {
      uint8_t* words = block + (2 + 8 * pair) * kLanes;
      const U32 first = swapped(load<U32>(words), 0x0000FF00, 8);
      const U32 second = swapped(load<U32>(words + 4 * kLanes), 0x0000FF00, 8);
      const U32 high = first >> 16 | (second & 0xFFFF0000);
      const U32 signs = by_nibble(byte_bits<7>(high, 1) | moved_bits<1>(high, 0, 7));
      store(words, (first & 0xFFFF) | second << 16);
      store(words + 4 * kLanes, running_parities(signs, signs));
    }
  }

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    Indices<codebooks::kIQ2_XS> indices[8];
    for (int i = 0; i < 8; ++i) {
      indices[i].set(block.at(2 + 8 * i), spread_nibble(block.u32(6 + 8 * i) >> 28));
    }
    for (int pair = 0; pair < 8; ++pair) {
      const auto scale = [&](int index) {
        return odd_scale<4>(factor, block.u8(66 + pair), 4 * index);
      };
      const U32 signs = even_signs(block.u32(6 + 8 * pair));
      emit_iq2<kShape>(2 * pair, indices[pair].look_up(), signs, scale, emit);
    }
  }
};

struct IQ2_S {
  static constexpr char kName[] = "IQ2_S";
  static constexpr int kWeights = 256;
  // factor, low index bits, signs, high index bits, scales
  static constexpr Field kFields[] = {{2, 2}, {32, 4}, {32, 4}, {8, 1}, {8, 1}};
  static constexpr Shape kShape = {.weights = 16, .max_code = 107, .bias = 64};

  static void recode(uint8_t* block) { recode_words(block, 34, 4, by_nibble); }

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.125F;
    Indices<codebooks::kIQ2_S> indices[8];
    for (int i = 0; i < 8; ++i) indices[i].set(block.at(2 + 4 * i), spread<2>(block.u8(66 + i)));
    for (int pair = 0; pair < 8; ++pair) {
      const auto scale = [&](int index) {
        return odd_scale<4>(factor, block.u8(74 + pair), 4 * index);
      };
      emit_iq2<kShape>(2 * pair, indices[pair].look_up(), block.u32(34 + 4 * pair), scale, emit);
    }
  }
};

// The codes of an IQ3 group, whose indices are `indices[0]` and `indices[1]`.
template <Shape S>
inline void set_iq3(Group<S>& group, const int8_t (&codes)[16], const auto* indices, U32 signs) {
  unroll<2>([&](int half) {
    const Entries entries = indices[half].look_up();
    unroll<4>([&](int item) {
      const int word = 4 * half + item;
      const U32 sign = moved_bits<1>(signs, word % 2 * 4 + word / 2, 3);
      group.codes[word] = lookup(codes, entries.items[item] | sign);
    });
  });
}

struct IQ3_XXS {
  static constexpr char kName[] = "IQ3_XXS";
  static constexpr int kWeights = 256;
  // factor; an index for each four weights; for each group, a word of signs and scale
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {32, 4}};
  // Magnitudes are 4 to 52 in steps of 8, then 62; codes count in twos.
  static constexpr Shape kShape = {.weights = 32, .max_code = 63, .bias = 32};
  static constexpr int8_t kCodes[16] = {34, 38, 42, 46, 50, 54, 58, 63,
                                        30, 26, 22, 18, 14, 10, 6,  1};

  static void recode(uint8_t* block) { recode_words(block, 66, 4, recoded_signs_and_scale); }

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0) * 0.5F;
    Indices<codebooks::kIQ3_XXS> indices[16];
    for (int i = 0; i < 16; ++i) indices[i].set(block.at(2 + 4 * i));
    for (int index = 0; index < 8; ++index) {
      const U32 rest = block.u32(66 + 4 * index);
      Group<kShape> group{};
      group.scale = odd_scale<4>(factor, rest, 28);
      set_iq3(group, kCodes, indices + 2 * index, even_signs(rest));
      emit(index, group);
    }
  }
};

struct IQ3_S {
  static constexpr char kName[] = "IQ3_S";
  static constexpr int kWeights = 256;
  // factor, low index bits, high index bits, signs, scales
  static constexpr Field kFields[] = {{2, 2}, {64, 4}, {8, 4}, {32, 4}, {4, 4}};
  // Magnitudes are the odd numbers to 15.
  static constexpr Shape kShape = {.weights = 32, .max_code = 31, .bias = 16};
  static constexpr int8_t kCodes[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

  // A word has the high bits of eight words of indices. Each moves to the byte of its index.
  static void recode(uint8_t* block) {
    recode_words(block, 74, 4, by_nibble);
    recode_words<2>(block, 66, 4, by_nibble);
  }

  static void decode(Block block, auto&& emit) {
    const F32 factor = block.f16(0);
    Indices<codebooks::kIQ3_S> indices[16];
    for (int i = 0; i < 16; ++i) {
      const U32 high = byte_bits<1>(block.u32(66 + i / 8 * 4), i % 2 * 4 + i % 8 / 2);
      indices[i].set(block.at(2 + 4 * i), high);
    }
    for (int index = 0; index < 8; ++index) {
      Group<kShape> group{};
      group.scale = odd_scale<4>(factor, block.u32(106), 4 * index);
      set_iq3(group, kCodes, indices + 2 * index, block.u32(74 + 4 * index));
      emit(index, group);
    }
  }
};

}  // namespace moe::kernels::MOE_ISA
