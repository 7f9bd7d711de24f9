// One lane of plain C++: the reference, and the build for CPUs with nothing better. It also says
// what each operation of an instruction set means.
#pragma once

#include <cmath>

#define MOE_LANES 1
#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

// How many tokens each kernel's registers hold at once. No result depends on these.
inline constexpr int kBlockTokens = 2;
inline constexpr int kFloatTokens = 2;
inline constexpr int kAttentionQueries = 1;

// a * b + c, rounded once. The C library's is very slow without hardware support, and MinGW's is
// inexact. A double gives the answer unless it lands midway between two floats or among the
// subnormals. There, making an inexact sum odd keeps the second rounding from being misled.
inline F32 fma(F32 a, F32 b, F32 c) {
  const double product = static_cast<double>(a[0]) * b[0];
  const double sum = product + c[0];
  auto bits = as<uint64_t>(sum);
  if ((bits & 0x1FFFFFFF) == 0x10000000 || (sum != 0 && std::fabs(sum) < 0x1p-126)) {
    const double added = sum - product;
    const double lost = (product - (sum - added)) + (c[0] - added);
    if (lost != 0 && bits % 2 == 0) bits = (lost > 0) == (sum > 0) ? bits + 1 : bits - 1;
  }
  return F32{static_cast<float>(as<double>(bits))};
}

// Each of these reads or writes one narrow element for every lane.
inline U32 load_u8(const void* address) { return U32{load<uint8_t>(address)}; }
inline U32 load_u16(const void* address) { return U32{load<uint16_t>(address)}; }
inline void store_i8(void* address, I32 values) { store(address, static_cast<int8_t>(values[0])); }

inline F32 load_f16(const void* address) {
  const uint32_t half = load<uint16_t>(address);
  const uint32_t rest = half & 0x7FFF;
  uint32_t bits = (rest << 13) + ((127 - 15) << 23);
  if (rest < 0x400) bits = as<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  if (rest >= 0x7C00) bits |= 0x7F800000;
  return as<F32>(bits | (half & 0x8000) << 16);
}

// Like load_f16, from the first or the second half of a vector.
inline F32 widen_f16(U32 values, int half) {
  const auto bits = static_cast<uint16_t>(values[0] >> 16 * half);
  return load_f16(&bits);
}

inline void store_f16(void* address, F32 values) {
  const float size = std::fabs(values[0]);
  const auto bits = as<uint32_t>(size);
  uint32_t half = (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Adding a half leaves multiples of 2^-24, rounded to even, in the low bits.
  if (size < 0x1p-14F) half = as<uint32_t>(size + 0.5F) & 0x7FF;
  if (size >= 65520.0F) half = 0x7C00;
  if (std::isnan(size)) half = 0x7E00;
  store(address, static_cast<uint16_t>(half | (as<uint32_t>(values) >> 16 & 0x8000)));
}

inline int32_t sum_lanes(I32 values) { return values[0]; }
inline int32_t max_lanes(I32 values) { return values[0]; }

// Replaces each byte, whose top bit is clear, with the table's entry for its low nibble.
inline U32 lookup(const int8_t (&table)[16], U32 indices) {
  const auto bytes = as<I8>(indices & 0x0F0F0F0F);
  return as<U32>(I8{table[bytes[0]], table[bytes[1]], table[bytes[2]], table[bytes[3]]});
}

// Each lane's entry of the table. The indices are in memory, where scalar loads can reach them.
template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  return U32{table[index_at<Index>(words, 0, part)]};
}

// Signed codes go through for_dot once, which adds kSignedBias to each.
inline constexpr int kSignedBias = 0;
inline U32 for_dot(U32 signed_codes) { return signed_codes; }

// Adds the products of each lane's four codes and its four signed inputs. Each pair of products
// must fit in 16 bits. The codes are signed too, unless kDotsAreUnsigned.
inline constexpr bool kDotsAreUnsigned = false;
inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  for (int i = 0; i < 4; ++i) sums[0] += as<I8>(codes)[i] * as<I8>(inputs)[i];
  return sums;
}

// An exact sum of products for each lane. Step `Step` of `Steps` multiplies the four codes of
// every lane, none above MaxCode, by activations 4 * Step to 4 * Step + 3.
template <int MaxCode, int Steps>
struct Dot {
  I32 total;

  template <int Step>
  void add(U32 codes, const int8_t* activations) {
    const auto bytes = as<I8>(codes);
    for (int i = 0; i < 4; ++i) total[0] += bytes[i] * activations[4 * Step + i];
  }
};

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/gathered_codebooks.h"
