// Kernels over one padded row of activations.
#include "kernels/hash.h"
#include "kernels/simd.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

MOE_KERNEL void quantize(const float* values, int width, QuantizedBlock* blocks) {
  constexpr int kVectors = QuantizedBlock::kWidth / kLanes;
  for (int first = 0; first < width; first += QuantizedBlock::kWidth) {
    // Compared as integers, NaN is the largest size, so it reaches the scale and is not lost.
    I32 sizes{};
    for (int v = 0; v < kVectors; ++v) {
      const I32 size = load<I32>(values + first + v * kLanes) & 0x7FFFFFFF;
      sizes = size > sizes ? size : sizes;
    }
    const auto largest = as<float>(max_lanes(sizes));
    const bool usable = largest > 0x1p-120F && largest < kInfinity;
    const F32 inverse = splat(usable ? 127.0F / largest : 0.0F);

    QuantizedBlock& block = *blocks++;
    I32 halves[2] = {};
    unroll<kVectors>([&](int v) {
      const F32 rounded = fma(load<F32>(values + first + v * kLanes), inverse, splat(kRounder));
      const I32 codes = as<I32>(as<U32>(rounded) << 24) >> 24;
      store_i8(block.codes + v * kLanes, codes);
      halves[2 * v / kVectors] += codes;
    });
    const int32_t low = sum_lanes(halves[0]);
    const int32_t high = sum_lanes(halves[1]);
    const int32_t sums[3] = {low + high, low, high};
    block.scale = largest / 127.0F;
    for (int part = 0; part < 3; ++part) {
      block.negated_sum[part] = -sums[part];
      block.scaled_sum[part] = block.scale * static_cast<float>(sums[part]);
    }
  }
}

MOE_KERNEL float dot(const float* first, const float* second, int width) {
  Reduction total(0);
  total.over(width,
             [&](F32 sum, int i) { return fma(load<F32>(first + i), load<F32>(second + i), sum); });
  return total.sum();
}

MOE_KERNEL void rms_norm(const float* values, const float* weight, int width, float epsilon,
                         float* out) {
  const float mean = dot(values, values, width) / static_cast<float>(width);
  // An overflowed sum would scale the row to zeros in silence; infinity stays visible.
  const float scale = mean < kInfinity ? 1 / __builtin_sqrtf(mean + epsilon) : mean;
  for (int i = 0; i < padded(width); i += kLanes) {
    const F32 scaled = load<F32>(values + i) * scale;
    store(out + i, weight == nullptr ? scaled : scaled * load<F32>(weight + i));
  }
}

MOE_KERNEL void add_scaled(float* total, const float* values, float scale, int width) {
  for (int i = 0; i < padded(width); i += kLanes) {
    store(total + i, fma(load<F32>(values + i), splat(scale), load<F32>(total + i)));
  }
}

MOE_KERNEL void add_products(float* total, const float* first, const float* second, int width) {
  for (int i = 0; i < padded(width); i += kLanes) {
    store(total + i, fma(load<F32>(first + i), load<F32>(second + i), load<F32>(total + i)));
  }
}

MOE_KERNEL void activate(const Gating& gating, const float* gate, const float* up, int width,
                         float* out) {
  const F32 limit = splat(gating.limit);
  const F32 sharpness = splat(-gating.sharpness);
  const F32 offset = splat(gating.up_offset);
  const auto apply = [&](auto function) {
    for (int i = 0; i < padded(width); i += kLanes) {
      // A limit must not hide what is not finite: NaN passes every comparison by, and zero times
      // infinity makes one.
      auto value = load<F32>(gate + i);
      value = function(value > limit ? limit + value * 0.0F : value);
      if (up != nullptr) {
        auto factor = load<F32>(up + i);
        const F32 bound = limit + factor * 0.0F;
        factor = factor > limit ? bound : factor;
        value *= (factor < -limit ? -bound : factor) + offset;
      }
      store(out + i, value);
    }
  };
  if (gating.function == Gating::kSilu) {
    apply([&](F32 x) { return x / (1.0F + exp(x * sharpness)); });
  } else if (gating.function == Gating::kGeluTanh) {
    // (1 + tanh(y)) / 2 is sigmoid(2 y), and y is sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kSlope = -1.5957691216F;
    apply([&](F32 x) {
      return x / (1.0F + exp(x * fma(x * x, splat(0.044715F * kSlope), splat(kSlope))));
    });
  } else {
    apply([&](F32 x) { return x * (x > 0.0F ? x : F32{}); });
  }
}

MOE_KERNEL void soft_cap(float* values, int width, float cap) {
  const F32 slope = splat(-2 / cap);
  for (int i = 0; i < padded(width); i += kLanes) {
    const auto value = load<F32>(values + i);
    const F32 power = exp(maximum(value, -value) * slope);
    const F32 size = (1.0F - power) / (1.0F + power) * cap;
    store(values + i, (value < 0.0F ? -size : size) + value * 0.0F);  // infinity must still show
  }
}

MOE_KERNEL void sigmoid_gate(const float* gate, const float* values, int width, float* out) {
  for (int i = 0; i < padded(width); i += kLanes) {
    store(out + i, load<F32>(values + i) / (1.0F + exp(-load<F32>(gate + i))));
  }
}

MOE_KERNEL float row_maximum(const float* values, int width) {
  Reduction largest(-kInfinity);
  largest.over(width, [&](F32 so_far, int i) { return maximum(so_far, load<F32>(values + i)); });
  return largest.max();
}

MOE_KERNEL float exponentials(const float* values, int width, float shift, float scale,
                              float* out) {
  Reduction total(0);
  total.over(width, [&](F32 sum, int i) {
    const F32 weight = exp((load<F32>(values + i) - shift) * scale);
    store(out + i, weight);
    return sum + weight;
  });
  return total.sum();
}

MOE_KERNEL size_t contenders(const Race& race, int32_t* tokens) {
  // Even tokens and odd ones are hashed apart, so that their top words interleave with no shuffle.
  constexpr int kPairs = larger(1, kLanes / 2);
  using U64 = uint64_t __attribute__((vector_size(8 * kPairs)));
  U64 offsets;
  for (int pair = 0; pair < kPairs; ++pair) offsets[pair] = race.key + (2 * pair + 1) * kHashStep;

  size_t count = 0;
  for (int first = 0; first < race.tokens; first += kRowGroup) {
    U32 found{};
    unroll<kRowGroup / kLanes>([&](int v) {
      const int token = first + v * kLanes;
      const F32 weights = load<F32>(race.weights + token);
      I32 contends = weights >= race.least_weight;
      if (race.longest_wait < kInfinity) {
        const U64 even = offsets + static_cast<uint64_t>(token) * kHashStep;
        const U64 tops = scramble(even) >> 32 | scramble(even + kHashStep) >> 32 << 32;
        contends &= to_float(load<U32>(&tops) >> 8) * 0x1p-24F <= weights * race.longest_wait;
      }
      U32 bits;
      for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1U << (v * kLanes + lane);
      found |= as<U32>(contends) & bits;
    });
    for (auto rest = static_cast<uint32_t>(sum_lanes(as<I32>(found))); rest != 0;
         rest &= rest - 1) {
      tokens[count++] = first + __builtin_ctz(rest);
    }
  }
  return count;
}

}  // namespace moe::kernels::MOE_ISA
