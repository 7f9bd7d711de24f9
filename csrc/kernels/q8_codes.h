// How the q8 cache turns keys, values and queries into integers, and the product of weights and
// values that both of its layouts use.
//
// Each block of 32 values is first multiplied by a Hadamard matrix. That keeps dot products, and
// spreads a channel that is far larger than the others over the whole block.
//
// One side of every product has seven bits, so that two products always fit in 16 bits and
// `add_dots` is exact on every CPU. A query has two such digits, and a softmax weight has one.
#pragma once

#include "kernels/cache_types.h"

namespace moe::kernels::MOE_ISA::q8 {

inline constexpr int kBlock = kRowGroup;
inline constexpr int kBlockVectors = kBlock / kLanes;
// A step of a product takes four codes from each lane.
inline constexpr int kBlockSteps = kBlock / 4;
inline constexpr int kTileBytes = kPageTokens * kBlock;
inline constexpr int kDigitBits = 7;
// Keys are stored with this added, and so are values that are keys too.
inline constexpr uint8_t kKeyBias = 128;
inline constexpr int32_t kInfinityBits = 0x7F800000;
static_assert(kBlock == kPageTokens);

// A float without its sign and its last 15 bits.
using Scale = uint16_t;
inline constexpr int kScaleShift = 15;
inline constexpr Scale kNanScale = 0xFF80;

inline F32 scales_at(const uint8_t* address) { return as<F32>(load_u16(address) << kScaleShift); }

// The matrix is its own inverse.
inline void turn_block(float* block) {
  constexpr float kNormaliser = 0.176776695F;
  float stages[6][kBlock];
  for (int i = 0; i < kBlock; ++i) stages[0][i] = block[i] * kNormaliser;
  unroll<5>([&](auto stage) {
    for (int i = 0; i < kBlock / 2; ++i) {
      stages[stage + 1][i] = stages[stage][2 * i] + stages[stage][2 * i + 1];
      stages[stage + 1][i + kBlock / 2] = stages[stage][2 * i] - stages[stage][2 * i + 1];
    }
  });
  std::memcpy(block, stages[5], sizeof stages[5]);
}

// A last block that is not whole stays as it is.
MOE_KERNEL inline void turn(float* values, int count) {
  for (int first = 0; first + kBlock <= count; first += kBlock) turn_block(values + first);
}

// As a float's bits, so that a NaN is the largest. The floor keeps products from being subnormal.
inline int32_t largest_size(const float* values, int count) {
  int32_t largest = as<int32_t>(0x1p-40F);
  for (int i = 0; i < count; ++i) largest = larger(largest, as<int32_t>(values[i]) & INT32_MAX);
  return largest;
}

// Tries the 16 smallest scales at which every code fits, which takes a quarter off the squared
// error of the smallest alone.
inline Scale best_scale(const float* values, int count, float largest) {
  constexpr int kTried = 16;
  const uint32_t least = (as<uint32_t>(largest / 127.25F) >> kScaleShift) + 1;
  const float unit = 1 / as<float>(least << kScaleShift);
  float errors[kTried];
  for (int first = 0; first < kTried; first += kLanes) {
    U32 tried;
    for (int lane = 0; lane < kLanes; ++lane) tried[lane] = (least + first + lane) << kScaleShift;
    const F32 inverse = 1 / as<F32>(tried);
    F32 sums[4] = {};
    for (int i = 0; i < count; i += 4) {
      unroll<4>([&](int part) {
        const F32 codes = values[i + part] * inverse;
        const F32 error = (codes + kRounder) - kRounder - codes;
        sums[part] += error * error;
      });
    }
    const F32 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const F32 step = as<F32>(tried) * unit;
    store(errors + first, sum * step * step);
  }
  // Each error's last bits say which scale it belongs to.
  int32_t best = INT32_MAX;
  for (int i = 0; i < kTried; ++i) best = smaller(best, (as<int32_t>(errors[i]) & -kTried) | i);
  return static_cast<Scale>(least + best % kTried);
}

// Turns the values and writes their codes, plus `bias`. What is not finite gives a scale of NaN.
MOE_KERNEL inline Scale quantize(float* values, int count, uint8_t bias, uint8_t* codes) {
  turn(values, count);
  const int32_t largest = largest_size(values, count);
  if (largest >= kInfinityBits) {
    std::memset(codes, bias, count);
    return kNanScale;
  }
  const Scale scale = best_scale(values, count, as<float>(largest));
  const float inverse = 1 / as<float>(uint32_t{scale} << kScaleShift);
  for (int i = 0; i < count; ++i) {
    codes[i] = static_cast<uint8_t>(as<uint32_t>(values[i] * inverse + kRounder) + bias);
  }
  return scale;
}

// An encoded query is words of four bytes: its scale, and then its blocks. A block is the negated
// sum of its codes, and then for each step four high digits and four low ones.
inline constexpr int kQueryBlockWords = 1 + 2 * kBlockSteps;
constexpr int query_block(int block) { return 1 + block * kQueryBlockWords; }
constexpr int digits_at(int step, int digit) { return 1 + 2 * step + digit; }
constexpr int query_words(int size) { return 1 + padded(size) / kBlock + size / 2; }

MOE_KERNEL inline void encode_query(float* query, int size) {
  constexpr int kHalf = 1 << (kDigitBits - 1);
  constexpr float kLargestCode = (kHalf << kDigitBits) - kHalf - 1;
  turn(query, size);
  const int32_t largest = largest_size(query, size);
  const float scale = as<float>(largest) / kLargestCode;
  const float inverse = 1 / scale;
  int16_t codes[kLargestHead];
  for (int i = 0; i < size; ++i) {
    codes[i] = static_cast<int16_t>(as<uint32_t>(query[i] * inverse + kRounder));
  }
  if (largest >= kInfinityBits) std::memset(codes, 0, sizeof codes);
  query[0] = largest < kInfinityBits ? scale : as<float>(uint32_t{kNanScale} << kScaleShift);
  for (int first = 0; first < size; first += kBlock) {
    const int count = smaller(kBlock, size - first);
    int8_t digits[2][kBlock] = {};
    int32_t sum = 0;
    for (int i = 0; i < count; ++i) {
      const int high = (codes[first + i] + kHalf) >> kDigitBits;
      digits[0][i] = static_cast<int8_t>(high);
      digits[1][i] = static_cast<int8_t>(codes[first + i] - high * (1 << kDigitBits));
      sum += codes[first + i];
    }
    float* words = query + query_block(first / kBlock);
    store(words, -sum);
    for (int step = 0; step < count / 4; ++step) {
      std::memcpy(words + digits_at(step, 0), &digits[0][4 * step], 4);
      std::memcpy(words + digits_at(step, 1), &digits[1][4 * step], 4);
    }
  }
}

// A block's product starts from `first_sums`, takes the high digits, is shifted, and takes the low
// ones. The shift multiplies the negated sum by the keys' bias, which cancels that bias.
static_assert(kKeyBias == 1 << kDigitBits);
inline I32 first_sums(I32 negated_sums) { return kDotsAreUnsigned ? negated_sums : I32{}; }
inline U32 for_dots(U32 key_codes) { return kDotsAreUnsigned ? key_codes : key_codes ^ 0x80808080; }
inline I32 shifted(I32 sums) { return as<I32>(as<U32>(sums) << kDigitBits); }

// A softmax weight is multiplied by its value's scale. One query's weights for 32 positions then
// share a scale of their own, which comes from the largest.
inline constexpr float kLargestWeightCode = (1 << kDigitBits) - 1;
inline constexpr int32_t kLeastWeightBits = as<int32_t>(0x1p-100F);
inline I32 larger_bits(I32 largest, F32 weights) {
  const auto bits = as<I32>(weights);
  return bits > largest ? bits : largest;
}
inline U32 weight_codes(F32 weights, F32 inverse) {
  return as<U32>(fma(weights, inverse, splat(kRounder))) & 0x7F;
}

// How many queries' sums the registers hold, as integers and as floats.
inline constexpr int kQueries = kLanes == 16 ? 6 : kAttentionQueries;

// Adds a tile of values, [position / 4][dimension][position % 4], to 32 outputs of some queries.
// A query's weights are a word of codes for each step, and then their scale.
template <int QueryStride, int StepStride, int Queries>
inline void add_tile(const uint8_t* tile, const uint8_t* upcoming, const float* weights,
                     RowSums<Queries>& outputs) {
  I32 sums[Queries][kBlockVectors] = {};
  Prefetcher ahead(upcoming);
  for (int step = 0; step < kBlockSteps; ++step) {
    if (upcoming != nullptr) ahead.advance<4 * kBlock>();
    unroll<kBlockVectors>([&](int v) {
      const auto values = load<I32>(tile + 4 * (step * kBlock + v * kLanes));
      unroll<Queries>([&](int q) {
        const auto codes = load<uint32_t>(weights + q * QueryStride + step * StepStride);
        sums[q][v] = add_dots(sums[q][v], codes + U32{}, values);
      });
    });
  }
  unroll<Queries>([&](int q) {
    const F32 scale = splat(weights[q * QueryStride + kBlockSteps * StepStride]);
    unroll<kBlockVectors>(
        [&](int v) { outputs.sums[q][v] = fma(to_float(sums[q][v]), scale, outputs.sums[q][v]); });
  });
}

}  // namespace moe::kernels::MOE_ISA::q8
