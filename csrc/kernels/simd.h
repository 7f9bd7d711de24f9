// The instruction set that this translation unit is compiled for, and helpers built on it.
//
// Everything here lives in that set's own namespace. Code that includes this file keeps clear of
// the standard library's templates: the linker keeps one copy of each, and it could be the copy
// with instructions that the CPU lacks.
#pragma once

#include "kernels/kernels.h"
#include MOE_ISA_HEADER

// A kernel's helpers and lambdas must all be inlined, or its arrays of vectors leave registers.
#define MOE_KERNEL __attribute__((flatten, noinline))

namespace moe::kernels::MOE_ISA {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr int kCacheLine = 64;
// How far ahead weights are fetched. A server's core needs this much in flight to read at its
// speed.
inline constexpr int kPrefetchBytes = 6144;

constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

template <int Value>
struct Constant {
  constexpr operator int() const { return Value; }  // NOLINT(google-explicit-constructor)
};

// Calls body(0) to body(Count - 1), each index a compile-time constant.
template <int Count, int Index = 0, class Body>
inline void unroll(Body&& body) {
  if constexpr (Index < Count) {
    body(Constant<Index>{});
    unroll<Count, Index + 1>(body);
  }
}

// Calls body(count) with count, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
inline void with_constant(int count, Body&& body) {
  if (count == Most) {
    body(Constant<Most>{});
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(count, body);
  }
}

// Calls body(first, count) over `total` items in runs of nearly equal length, because a short
// last run would leave most of a register tile idle.
template <int Most, class Body>
inline void in_even_runs(int total, Body&& body) {
  for (int first = 0, runs = (total + Most - 1) / Most; runs > 0; --runs) {
    const int count = (total - first + runs - 1) / runs;
    with_constant<Most>(count, [&](auto constant) { body(first, constant); });
    first += count;
  }
}

inline F32 splat(float value) { return value - F32{}; }
inline I32 splat(int32_t value) { return value + I32{}; }
inline F32 to_float(I32 values) { return __builtin_convertvector(values, F32); }
inline F32 to_float(U32 small_values) { return to_float(as<I32>(small_values)); }
inline F32 maximum(F32 a, F32 b) { return a > b ? a : b; }

// Fetches ahead of a kernel, at the kernel's own pace and each line exactly once: asking again
// for lines that were still on their way halved the bandwidth of a Zen 4 core.
class Prefetcher {
 public:
  explicit Prefetcher(const uint8_t* start) : next_(start), end_(start) {}

  template <int Bytes>
  void advance() {
    // Not in a lambda: GCC deletes calls to a function that does nothing but prefetch.
    for (int line = 0; line < Bytes / kCacheLine; ++line)
      __builtin_prefetch(next_ + line * kCacheLine);
    next_ += Bytes / kCacheLine * kCacheLine;
    end_ += Bytes;
    if (Bytes % kCacheLine != 0 && next_ < end_) {
      __builtin_prefetch(next_);
      next_ += kCacheLine;
    }
  }

  // All the parts together advance by `Bytes`.
  template <int Bytes, int Part, int Parts>
  void advance_part() {
    constexpr int kLines = Bytes / kCacheLine;
    constexpr int kWhole = (Part + 1) * kLines / Parts - Part * kLines / Parts;
    advance<kWhole * kCacheLine + (Part == 0 ? Bytes % kCacheLine : 0)>();
  }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
};

// Adding this to a float below 2^22 leaves it, rounded to an integer, in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

// Within 1.5 units in the last place. Gives zero where the result would be subnormal, since
// subnormals slow some CPUs a hundredfold, and stops growing at exp(88).
inline F32 exp(F32 x) {
  x = x > 88.0F ? splat(88.0F) : x;
  const F32 rounded = fma(x, splat(1.44269504F), splat(kRounder));
  const F32 power = rounded - kRounder;
  const F32 rest = fma(power, splat(2.12194440e-4F), fma(power, splat(-0.693359375F), x));
  constexpr float kTaylor[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1.0F, 1.0F};
  F32 series = splat(1 / 5040.0F);
  unroll<7>([&](auto term) { series = fma(series, rest, splat(kTaylor[term])); });
  const auto two_to_power = as<F32>((as<U32>(rounded) + 127) << 23);
  return x < -87.0F ? F32{} : series * two_to_power;
}

// Reductions keep sixteen running values, whatever the vector width, and fold them in one order.
struct Reduction {
  static constexpr int kWidth = 16;
  static constexpr int kVectors = kWidth / kLanes;
  F32 parts[kVectors];

  explicit Reduction(float start = 0) {
    for (F32& part : parts) part = splat(start);
  }

  // Calls part = step(part, index) for every vector of a padded row.
  template <class Step>
  void over(int width, Step&& step) {
    for (int first = 0; first < padded(width); first += kWidth) {
      for (int v = 0; v < kVectors; ++v) parts[v] = step(parts[v], first + v * kLanes);
    }
  }

  template <class Combine>
  float fold(Combine&& combine) const {
    float values[kWidth];
    std::memcpy(values, parts, sizeof values);
    unroll<4>([&](auto round) {
      constexpr int kHalf = kWidth / 2 >> round;
      for (int i = 0; i < kHalf; ++i) values[i] = combine(values[i], values[i + kHalf]);
    });
    return values[0];
  }
  float sum() const {
    return fold([](float a, float b) { return a + b; });
  }
  float max() const {
    return fold([](float a, float b) { return a > b ? a : b; });
  }
};

}  // namespace moe::kernels::MOE_ISA
