// Products of float formats with float32 activations. Each output is one chain of fused
// multiply-adds from the first column to the last, however many rows and tokens run beside it.
#include "kernels/formats/floats.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace {

constexpr int kStrips = kRowGroup / kLanes;

// With few tokens, more strips keep enough chains in flight to hide the latency of each.
constexpr int strips_for(int tokens) { return tokens <= 2 ? smaller(4, kStrips) : 2; }

// Some columns of a row group. Past the first column, its products add to the outputs.
struct Stretch {
  const uint8_t* weights;
  size_t strip_bytes;
  int first_column;
  int columns;
  ptrdiff_t lead_bytes;  // the stretch that lies this far on is fetched meanwhile
  const float* scales;   // for each row, if the format has them
};

template <class F>
inline F32 scales_of(const Stretch& stretch, int row) {
  if constexpr (F::kScaled) return load<F32>(stretch.scales + row) * F::kUnit;
  return F32{};
}

template <class F>
inline F32 widen(const uint8_t* weights, int index, F32 scales) {
  const F32 weight = F::weight({weights}, index);
  return F::kScaled ? weight * scales : weight;
}

template <class F, int Tokens>
MOE_KERNEL void multiply_stretch(const Product& product, const Stretch& stretch, int first_token) {
  constexpr int kAtOnce = strips_for(Tokens);
  constexpr int kStepBytes = kBlockBytes<F> * kLanes;
  const float* inputs[Tokens];
  unroll<Tokens>(
      [&](int t) { inputs[t] = input_of<float>(product, first_token + t) + stretch.first_column; });

  const ptrdiff_t lead_bytes = first_token == 0 ? stretch.lead_bytes : 0;
  for (int row = 0; row < kRowGroup; row += kAtOnce * kLanes) {
    const uint8_t* weights = stretch.weights + row / kLanes * stretch.strip_bytes;
    F32 scales[kAtOnce];
    unroll<kAtOnce>([&](int s) { scales[s] = scales_of<F>(stretch, row + s * kLanes); });
    F32 sums[kAtOnce][Tokens];
    unroll<Tokens>([&](int t) {
      const float* outputs = output_of(product, first_token + t, row);
      unroll<kAtOnce>([&](int s) {
        sums[s][t] = stretch.first_column == 0 ? F32{} : load<F32>(outputs + s * kLanes);
      });
    });
    for (int column = 0; column < stretch.columns; column += F::kWeights) {
      if (kStepBytes == kCacheLine || column / F::kWeights % (kCacheLine / kStepBytes) == 0) {
        for (int s = 0; s < kAtOnce; ++s)
          __builtin_prefetch(weights + s * stretch.strip_bytes + lead_bytes);
      }
      unroll<F::kWeights>([&](int index) {
        F32 widened[kAtOnce];
        unroll<kAtOnce>([&](int s) {
          widened[s] = widen<F>(weights + s * stretch.strip_bytes, index, scales[s]);
        });
        unroll<Tokens>([&](int t) {
          const F32 input = splat(inputs[t][column + index]);
          unroll<kAtOnce>([&](int s) { sums[s][t] = fma(widened[s], input, sums[s][t]); });
        });
      });
      weights += kStepBytes;
    }
    unroll<Tokens>([&](int t) {
      float* outputs = output_of(product, first_token + t, row);
      unroll<kAtOnce>([&](int s) { store(outputs + s * kLanes, sums[s][t]); });
    });
  }
}

template <class F>
void multiply_tokens(const Product& product, const Stretch& stretch) {
  in_even_runs<kFloatTokens>(product.tokens, [&](int first, auto tokens) {
    multiply_stretch<F, tokens>(product, stretch, first);
  });
}

// Calls body(stretch) for each run of `width` columns. The next group's codes are `group_bytes` on.
template <class F>
void in_stretches(const uint8_t* codes, size_t group_bytes, int columns, int width, auto&& body) {
  const auto count = (columns + width - 1) / width;
  const auto step_bytes = static_cast<int>(row_bytes<F>(width)) * kLanes;
  const int lead = (kPrefetchBytes - 1) / (step_bytes * kStrips) + 1;
  for (int index = 0; index < count; ++index) {
    const int upcoming = index + lead;
    body(Stretch{codes + static_cast<size_t>(index) * step_bytes, row_bytes<F>(columns) * kLanes,
                 index * width, smaller(width, columns - index * width),
                 upcoming / count * static_cast<ptrdiff_t>(group_bytes) +
                     (upcoming % count - index) * static_cast<ptrdiff_t>(step_bytes),
                 nullptr});
  }
}

// Only the first run of tokens fetches the next stretch, which for few tokens must be close.
template <class F>
void multiply_floats(const Product& product) {
  const int stretch_bytes = product.tokens <= kFloatTokens ? 8 << 10 : 64 << 10;
  const int width = stretch_bytes / (kRowGroup * kBlockBytes<F>)*F::kWeights;
  in_stretches<F>(product.weights, group_bytes<F>(product.columns), product.columns, width,
                  [&](const Stretch& stretch) { multiply_tokens<F>(product, stretch); });
}

template <class F>
void read_float_row(const uint8_t* group, int columns, int row, float* values) {
  for (int column = 0; column < columns; ++column) {
    const Block block = block_at<F>(group, columns, row, column);
    values[column] = F::weight(block, column % F::kWeights)[row % kLanes];
  }
}

// A column's weights are already side by side, as the lanes want them.
template <class F>
MOE_KERNEL void interleave_columns(const StoredColumns& stored, uint8_t* group) {
  constexpr int kBytes = kBlockBytes<F> / F::kWeights;
  const size_t strip_bytes = row_bytes<F>(stored.columns) * kLanes;
  for (int index = 0; index < stored.count; ++index) {
    uint8_t whole[kRowGroup * kBytes] = {};
    const uint8_t* weights = stored.bytes + index * stored.stride;
    if (stored.rows < kRowGroup) {
      weights = static_cast<uint8_t*>(std::memcpy(whole, weights, stored.rows * kBytes));
    }
    const int column = stored.first_column + index;
    uint8_t* block = group + row_bytes<F>(column) * kLanes + column % F::kWeights * kBytes;
    for (int row = 0; row < kRowGroup; row += kLanes, block += strip_bytes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        std::memcpy(block + lane * kBlockBytes<F>, weights + (row + lane) * kBytes, kBytes);
      }
    }
  }
}

template <class F>
constexpr Format float_format() {
  return {F::kName,
          F::kWeights,
          kBlockBytes<F>,
          0,
          false,
          group_bytes<F>,
          interleave<F>,
          multiply_floats<F>,
          read_float_row<F>,
          join_strips<F>,
          interleave_columns<F>};
}

// An FP8 row group is its scales, as [tile][row], and then its codes.
constexpr int kTileColumns = 128;

size_t scale_bytes(int columns) {
  return static_cast<size_t>((columns + kTileColumns - 1) / kTileColumns) * kRowGroup * 4;
}

size_t fp8_group_bytes(int columns) { return scale_bytes(columns) + group_bytes<Fp8>(columns); }

const float* scales_at(const uint8_t* group, int column) {
  return reinterpret_cast<const float*>(group + scale_bytes(column / kTileColumns * kTileColumns));
}

MOE_KERNEL void interleave_fp8(const Stored& stored, uint8_t* group) {
  std::memset(group, 0, scale_bytes(stored.columns));
  const float* scale = stored.scales;
  const uint8_t* code = stored.bytes;
  for (int row = 0; row < stored.rows; ++row) {
    for (int first = 0; first < stored.columns; first += kTileColumns, ++scale) {
      // The decoder would take a NaN for 480, so it spoils its scale instead.
      uint8_t carries = 0;
      const int count = smaller(kTileColumns, stored.columns - first);
      for (int i = 0; i < count; ++i) carries |= (*code++ & 0x7F) + 1;
      store(group + scale_bytes(first) + 4 * row, carries < 0x80 ? *scale : __builtin_nanf(""));
    }
  }
  interleave<Fp8>(stored, group + scale_bytes(stored.columns));
}

MOE_KERNEL void widen_fp8(const Stretch& stretch, F32 (&tile)[kStrips][kTileColumns]) {
  for (int s = 0; s < kStrips; ++s) {
    const F32 scales = scales_of<Fp8>(stretch, s * kLanes);
    for (int column = 0; column < stretch.columns; column += Fp8::kWeights) {
      const uint8_t* weights = stretch.weights + s * stretch.strip_bytes + column * kLanes;
      __builtin_prefetch(weights + stretch.lead_bytes);
      unroll<Fp8::kWeights>(
          [&](int index) { tile[s][column + index] = widen<Fp8>(weights, index, scales); });
    }
  }
}

// Decoding costs more than multiplying, so for many tokens it is done once, into a tile in L1.
void multiply_fp8(const Product& product) {
  const uint8_t* codes = product.weights + scale_bytes(product.columns);
  const size_t bytes = fp8_group_bytes(product.columns);
  in_stretches<Fp8>(codes, bytes, product.columns, kTileColumns, [&](Stretch stretch) {
    stretch.scales = scales_at(product.weights, stretch.first_column);
    Prefetcher(reinterpret_cast<const uint8_t*>(stretch.scales) + bytes).advance<4 * kRowGroup>();
    if (product.tokens <= kFloatTokens) return multiply_tokens<Fp8>(product, stretch);
    F32 tile[kStrips][kTileColumns];
    widen_fp8(stretch, tile);
    multiply_tokens<Float32>(product, {reinterpret_cast<const uint8_t*>(tile), sizeof tile[0],
                                       stretch.first_column, stretch.columns, 0, nullptr});
  });
}

void read_fp8_row(const uint8_t* group, int columns, int row, float* values) {
  read_float_row<Fp8>(group + scale_bytes(columns), columns, row, values);
  for (int column = 0; column < columns; ++column) {
    values[column] *= scales_at(group, column)[row] * Fp8::kUnit;
  }
}

}  // namespace

std::span<const Format> float_formats() {
  static constexpr Format kFormats[] = {
      float_format<Float32>(),
      float_format<Float16>(),
      float_format<Bfloat16>(),
      {Fp8::kName, Fp8::kWeights, kBlockBytes<Fp8>, kTileColumns, false, fp8_group_bytes,
       interleave_fp8, multiply_fp8, read_fp8_row, join_strips<Fp8>},
  };
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA
