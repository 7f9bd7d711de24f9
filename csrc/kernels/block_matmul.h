// Products of block formats with int8 activations.
//
// A group's products are summed as integers, which is exact in any order, and a row's groups are
// added in float from first to last. Both paths below do that through add_group, so a token gets
// the same bits alone as in a crowd. A few tokens are multiplied straight from the decoder's
// registers. For more, a stretch of two strips is decoded once into a tile that stays in L1.
#pragma once

#include "kernels/formats/group.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kDirectTokens = smaller(4, kBlockTokens);
inline constexpr int kTileStrips = 2;
inline constexpr int kTileColumns = 512;

// Adds one group of each strip, the one that starts at `column`, to the sums of each token. It
// calls before(word) ahead of each word's products.
template <Shape S, int Strips, int Tokens>
inline void add_group(const Group<S>* groups, const QuantizedBlock* const (&inputs)[Tokens],
                      unsigned column, F32 (&sums)[Strips][Tokens], auto&& before) {
  const unsigned block = column / QuantizedBlock::kWidth;
  const unsigned first = S.weights == QuantizedBlock::kWidth ? 0 : column % QuantizedBlock::kWidth;
  const unsigned part = S.weights == QuantizedBlock::kWidth ? 0 : 1 + first / S.weights;

  Dot<S.max_code, S.words()> dots[Strips][Tokens];
  unroll<Tokens>([&](int t) {
    const I32 correction = splat(inputs[t][block].negated_sum[part]) * S.bias;
    unroll<Strips>([&](int s) { dots[s][t].total = correction; });
  });
  unroll<S.words()>([&](auto word) {
    before(word);
    unroll<Tokens>([&](int t) {
      unroll<Strips>([&](int s) {
        dots[s][t].template add<word>(groups[s].codes[word], inputs[t][block].codes + first);
      });
    });
  });
  unroll<Tokens>([&](int t) {
    const QuantizedBlock& input = inputs[t][block];
    unroll<Strips>([&](int s) {
      F32& sum = sums[s][t];
      sum = fma(to_float(dots[s][t].total), groups[s].scale * input.scale, sum);
      if constexpr (S.has_offset) sum = fma(groups[s].offset, splat(input.scaled_sum[part]), sum);
    });
  });
}

template <class F>
inline constexpr int kGroupsPerBlock = F::kWeights / F::kShape.weights;

// The bytes of a strip that one group accounts for.
template <class F>
inline constexpr int kGroupBytes = kBlockBytes<F>* kLanes / kGroupsPerBlock<F>;

template <class F, int Tokens>
MOE_KERNEL void multiply_direct(const Product& product) {
  const QuantizedBlock* inputs[Tokens];
  unroll<Tokens>([&](int t) { inputs[t] = input_of<QuantizedBlock>(product, t); });
  static_assert(kPrefetchBytes > kBlockBytes<F> * kLanes, "a decoder may start at a block's end");
  Prefetcher ahead(product.weights + kPrefetchBytes);
  Block block{product.weights};
  for (int row = 0; row < kRowGroup; row += kLanes) {
    F32 sums[1][Tokens] = {};
    for (int column = 0; column < product.columns; column += F::kWeights) {
      F::decode(block, [&](int index, const Group<F::kShape>& group) {
        // A line at a time, since a burst of prefetches read a few percent more slowly on Zen 5.
        add_group(&group, inputs, column + index * F::kShape.weights, sums, [&](auto word) {
          ahead.advance_part<kGroupBytes<F>, word, F::kShape.words()>();
        });
      });
      block.bytes += kBlockBytes<F> * kLanes;
    }
    unroll<Tokens>([&](int t) { store(output_of(product, t, row), sums[0][t]); });
  }
}

template <Shape S>
struct Tile {
  Group<S> groups[kTileColumns / S.weights][kTileStrips];
  int row;
  int first_column;
  int columns;
  // Weights that a later tile will need, fetched a little with each group to hide their latency.
  const uint8_t* upcoming;
  int upcoming_bytes_per_group;
};

template <class F>
MOE_KERNEL void fill_tile(const Product& product, Tile<F::kShape>& tile) {
  for (int s = 0; s < kTileStrips; ++s) {
    Block block =
        block_at<F>(product.weights, product.columns, tile.row + s * kLanes, tile.first_column);
    for (int b = 0; b < tile.columns / F::kWeights; ++b) {
      F::decode(block, [&](int index, const Group<F::kShape>& group) {
        Group<F::kShape>& slot = tile.groups[b * kGroupsPerBlock<F> + index][s];
        unroll<F::kShape.words()>([&](int word) { slot.codes[word] = group.codes[word]; });
        slot.scale = group.scale;
        if constexpr (F::kShape.has_offset) slot.offset = group.offset;
      });
      block.bytes += kBlockBytes<F> * kLanes;
    }
  }
}

template <Shape S, int Tokens>
MOE_KERNEL void multiply_tile(const Product& product, Tile<S>& tile, int first_token) {
  const QuantizedBlock* inputs[Tokens];
  F32 sums[kTileStrips][Tokens];
  unroll<Tokens>([&](int t) {
    inputs[t] = input_of<QuantizedBlock>(product, first_token + t) +
                tile.first_column / QuantizedBlock::kWidth;
    const float* outputs = output_of(product, first_token + t, tile.row);
    unroll<kTileStrips>([&](int s) {
      sums[s][t] = tile.first_column == 0 ? F32{} : load<F32>(outputs + s * kLanes);
    });
  });
  const int fetch_bytes = first_token == 0 ? tile.upcoming_bytes_per_group : 0;
  for (int index = 0; index < tile.columns / S.weights; ++index) {
    for (int offset = 0; offset < fetch_bytes; offset += kCacheLine) {
      __builtin_prefetch(tile.upcoming + index * fetch_bytes + offset, 0, 2);
    }
    add_group(tile.groups[index], inputs, index * S.weights, sums, [](int) {});
  }
  unroll<Tokens>([&](int t) {
    float* outputs = output_of(product, first_token + t, tile.row);
    unroll<kTileStrips>([&](int s) { store(outputs + s * kLanes, sums[s][t]); });
  });
}

template <class F>
void multiply_blocks(const Product& product) {
  if (product.tokens <= kDirectTokens) {
    with_constant<kDirectTokens>(product.tokens,
                                 [&](auto tokens) { multiply_direct<F, tokens>(product); });
    return;
  }
  Tile<F::kShape> tile;
  constexpr int kTileRows = kTileStrips * kLanes;
  tile.upcoming = product.weights + kTileRows * row_bytes<F>(product.columns);
  tile.upcoming_bytes_per_group = kTileStrips * kGroupBytes<F>;
  for (tile.row = 0; tile.row < kRowGroup; tile.row += kTileRows) {
    for (int column = 0; column < product.columns; column += kTileColumns) {
      tile.first_column = column;
      tile.columns = smaller(kTileColumns, product.columns - column);
      fill_tile<F>(product, tile);
      in_even_runs<kBlockTokens>(product.tokens, [&](int first, auto tokens) {
        multiply_tile<F::kShape, tokens>(product, tile, first);
      });
      tile.upcoming += kTileRows * row_bytes<F>(tile.columns);
    }
  }
}

template <class F>
void read_block_row(const uint8_t* weights, int columns, int row, float* values) {
  static constexpr Shape kShape = F::kShape;
  const int lane = row % kLanes;
  for (int column = 0; column < columns; column += F::kWeights) {
    F::decode(block_at<F>(weights, columns, row, column), [&](int, const Group<kShape>& group) {
      for (int i = 0; i < kShape.weights; ++i) {
        const uint32_t code = group.codes[i / 4][lane] >> (i % 4 * 8);
        const auto value = static_cast<int8_t>(code - kShape.bias);
        *values++ = group.scale[lane] * static_cast<float>(value) + group.offset[lane];
      }
    });
  }
}

template <class F>
constexpr Format block_format() {
  return {
      F::kName,           F::kWeights,       kBlockBytes<F>, 0, true, group_bytes<F>, interleave<F>,
      multiply_blocks<F>, read_block_row<F>, join_strips<F>};
}

template <class... Formats>
std::span<const Format> block_formats() {
  static constexpr Format kFormats[] = {block_format<Formats>()...};
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA
