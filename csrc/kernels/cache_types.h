// The types in which keys and values are cached, and the product that both attention kernels use.
#pragma once

#include "kernels/simd.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kRowWidth = 32;
inline constexpr int kRowVectors = kRowWidth / kLanes;
static_assert(kRowWidth == kPageTokens && kRowWidth == kRowGroup);

struct KvFloat32 {
  static constexpr int kBytes = 4;
  static F32 read(const uint8_t* address) { return load<F32>(address); }
  static void write(uint8_t* address, F32 values) { store(address, values); }
};

struct KvFloat16 {
  static constexpr int kBytes = 2;
  static F32 read(const uint8_t* address) { return load_f16(address); }
  // What is out of range becomes NaN. An infinite key could get a weight of zero, and go unseen.
  static void write(uint8_t* address, F32 values) {
    constexpr uint32_t kRoundsToInfinity = 0x477FF000;
    const auto bits = as<U32>(values);
    store_f16(address,
              as<F32>((bits & 0x7FFFFFFF) < kRoundsToInfinity ? bits : U32{} + 0x7FC00000));
  }
};

struct KvBfloat16 {
  static constexpr int kBytes = 2;
  static F32 read(const uint8_t* address) { return as<F32>(load_u16(address) << 16); }
  static void write(uint8_t* address, F32 values) {
    const auto bits = as<U32>(values);
    const U32 nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const U32 halves = (bits & 0x7FFFFFFF) > 0x7F800000 ? U32{} + 0x7FC0 : nearest;  // keep NaN
    for (int i = 0; i < kLanes; ++i) store(address + 2 * i, static_cast<uint16_t>(halves[i]));
  }
};

template <class Kv>
inline constexpr int kRowBytes = kRowWidth* Kv::kBytes;

// The pages of a span from the first to the last that any query sees.
struct SeenPages {
  int first;
  int end;
};

inline SeenPages seen_pages(const AttentionSpan& span) {
  SeenPages seen{kSpanTokens / kPageTokens, 0};
  for (int q = 0; q < span.query_count; ++q) {
    seen.first = smaller(seen.first, span.visible[q].first / kPageTokens);
    seen.end = larger(seen.end, padded(span.visible[q].end) / kPageTokens);
  }
  return seen;
}

// Makes the scores that a query cannot see -infinity. Returns whether it sees any.
inline bool hide_scores(Visible visible, int length, float* scores) {
  for (int i = 0; i < visible.first; ++i) scores[i] = -kInfinity;
  for (int i = visible.end; i < length; ++i) scores[i] = -kInfinity;
  return visible.first < visible.end;
}

// For each query, 32 sums of rows times factors.
template <int Queries>
struct RowSums {
  F32 sums[Queries][kRowVectors];

  RowSums(const float* out, int stride, bool resume) {
    unroll<Queries>([&](int q) {
      unroll<kRowVectors>(
          [&](int v) { sums[q][v] = resume ? load<F32>(out + q * stride + v * kLanes) : F32{}; });
    });
  }

  template <class Kv, class Factor>
  void add(const uint8_t* row, Factor&& factor) {
    unroll<kRowVectors>([&](int v) {
      const F32 values = Kv::read(row + v * kLanes * Kv::kBytes);
      unroll<Queries>([&](int q) { sums[q][v] = fma(values, splat(factor(q)), sums[q][v]); });
    });
  }

  void write(float* out, int stride) const {
    unroll<Queries>([&](int q) {
      unroll<kRowVectors>([&](int v) { store(out + q * stride + v * kLanes, sums[q][v]); });
    });
  }
};

}  // namespace moe::kernels::MOE_ISA
