// What the decoder of a block format produces: groups of integer codes that share a scale.
//
// A format is a struct with kName, kWeights, kFields, kShape and
//   static void decode(Block block, auto&& emit)
// which calls emit(index, group) for each of the block's groups, in order. If it also has
//   static void recode(uint8_t* block)
// that rearranges a block's bits once, at load, into an order that is cheaper to decode.
#pragma once

#include "kernels/strip.h"

namespace moe::kernels::MOE_ISA {

// weight = scale * (code - bias) + offset
struct Shape {
  int weights;   // in a group: 16 or 32
  int max_code;  // at most 127, or kSignedCodes
  int bias = 0;
  bool has_offset = false;

  constexpr int words() const { return weights / 4; }
};

constexpr Shape signed_shape(int weights) { return {weights, kSignedCodes, kSignedBias}; }

template <Shape S>
struct Group {
  U32 codes[S.words()];  // four consecutive weights in each lane
  F32 scale;
  F32 offset;
};

// `Count` bits from each byte, starting at bit `first`.
template <int Count>
inline U32 byte_bits(U32 words, int first) {
  return words >> first & ((1U << Count) - 1) * 0x01010101U;
}

// The same bits, moved to start at bit `to` of their byte.
template <int Count>
inline U32 moved_bits(U32 words, int first, int to) {
  const U32 moved = first >= to ? words >> (first - to) : words << (to - first);
  return moved & (((1U << Count) - 1) << to) * 0x01010101U;
}

// `Count` bits from each lane, starting at bit `first`.
template <int Count>
inline U32 lane_bits(U32 words, int first) {
  return words >> first & ((1U << Count) - 1);
}

// Exchanges the bits under `mask` with those `distance` above them.
inline U32 swapped(U32 words, uint32_t mask, int distance) {
  const U32 changes = (words ^ words >> distance) & mask;
  return words ^ changes ^ changes << distance;
}

// Shown the constant, GCC replaces one multiplication with four shifts and additions.
inline U32 times(U32 words, uint32_t constant) {
  asm("" : "+r"(constant));
  return words * constant;
}

inline F32 unsigned_byte(U32 words, int index) { return to_float(lane_bits<8>(words, 8 * index)); }
inline F32 signed_byte(U32 words, int index) {
  return to_float(as<I32>(words << (24 - 8 * index)) >> 24);
}

// The common layout of 32 four-bit codes in 16 bytes: low nibbles first, then high ones.
inline U32 nibbles(Block block, int offset, int word) {
  return byte_bits<4>(block.u32(offset + word % 4 * 4), word / 4 * 4);
}

}  // namespace moe::kernels::MOE_ISA
