// Kernels that carry state from token to token. They take one token at a time, in prefill too, so
// a result does not depend on where a pass ends.
#include "kernels/simd.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace {

constexpr int kVectors = kRowGroup / kLanes;

}  // namespace

MOE_KERNEL void delta_rule(const DeltaStep& step) {
  const int rows = step.key_size;
  const float* __restrict key = step.key;
  const float* __restrict query = step.query;
  const float* from = step.from;
  float* to = step.to;

  // At a pass's first token neither snapshot is in the caches. The next call's state follows this.
  const bool is_cold = from != to;
  Prefetcher written(reinterpret_cast<const uint8_t*>(to));
  Prefetcher next(reinterpret_cast<const uint8_t*>(from + rows * kRowGroup));

  F32 corrections[kVectors] = {};
  for (int i = 0; i < rows; ++i) {
    if (is_cold) written.advance<kRowGroup * sizeof(float)>();
    unroll<kVectors>([&](int v) {
      const auto state = load<F32>(from + i * kRowGroup + v * kLanes);
      corrections[v] = fma(state, splat(key[i]), corrections[v]);
    });
  }
  const F32 decay = splat(step.decay);
  unroll<kVectors>([&](int v) {
    corrections[v] = (load<F32>(step.value + v * kLanes) - corrections[v] * decay) * step.strength;
  });

  F32 outputs[kVectors] = {};
  for (int i = 0; i < rows; ++i) {
    if (is_cold) next.advance<kRowGroup * sizeof(float)>();
    unroll<kVectors>([&](int v) {
      const int at = i * kRowGroup + v * kLanes;
      const F32 state = fma(load<F32>(from + at), decay, corrections[v] * key[i]);
      store(to + at, state);
      outputs[v] = fma(state, splat(query[i]), outputs[v]);
    });
  }
  unroll<kVectors>([&](int v) { store(step.output + v * kLanes, outputs[v]); });
}

MOE_KERNEL void scan(const ScanStep& step) {
  const int rows = step.key_size;
  const float* __restrict key = step.key;
  const float* __restrict query = step.query;
  const float* from = step.from;
  float* to = step.to;

  // At a pass's first token, the next call's state follows this one's, and is not in the caches.
  const bool is_cold = from != to;
  Prefetcher next_read(reinterpret_cast<const uint8_t*>(from + rows * kRowGroup));
  Prefetcher next_written(reinterpret_cast<const uint8_t*>(to + rows * kRowGroup));

  F32 decays[kVectors];
  F32 values[kVectors];
  unroll<kVectors>([&](int v) {
    decays[v] = load<F32>(step.decays + v * kLanes);
    values[v] = load<F32>(step.value + v * kLanes);
  });
  // Even and odd rows have a sum each, since one would wait for every addition.
  F32 sums[2][kVectors] = {};
  for (int first = 0; first < rows; first += 2) {
    if (is_cold) {
      next_read.advance<2 * kRowGroup * sizeof(float)>();
      next_written.advance<2 * kRowGroup * sizeof(float)>();
    }
    unroll<2>([&](int odd) {
      const int i = first + odd;
      unroll<kVectors>([&](int v) {
        const int at = i * kRowGroup + v * kLanes;
        const F32 state = fma(load<F32>(from + at), decays[v], values[v] * key[i]);
        store(to + at, state);
        sums[odd][v] = fma(state, splat(query[i]), sums[odd][v]);
      });
    });
  }
  unroll<kVectors>([&](int v) { store(step.output + v * kLanes, sums[0][v] + sums[1][v]); });
}

MOE_KERNEL void add_to_mean(SoftmaxMean& mean, const float* scores, const float* values) {
  for (int i = 0; i < kRowGroup; i += kLanes) {
    const auto score = load<F32>(scores + i);
    const auto sum = load<F32>(mean.sum + i);
    const F32 before = sum == 0 ? score : load<F32>(mean.largest + i);
    const F32 largest = maximum(before, score);
    const F32 kept = exp(before - largest);
    const F32 added = exp(score - largest);
    store(mean.largest + i, largest);
    store(mean.sum + i, fma(sum, kept, added));
    store(mean.total + i, fma(load<F32>(values + i), added, load<F32>(mean.total + i) * kept));
  }
}

}  // namespace moe::kernels::MOE_ISA
