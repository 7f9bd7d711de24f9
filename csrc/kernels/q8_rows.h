// Attention over a list of rows of the q8 cache. Each lane holds one query, as for floats.
//
// A row is blocks of 32 codes, each followed by its scale, so any run of blocks can be a key or a
// value. Weights therefore get new codes for each block of the values.
#pragma once

#include "kernels/listed_attention.h"
#include "kernels/q8_codes.h"

namespace moe::kernels::MOE_ISA::q8 {

inline constexpr int kBlockBytes = kBlock + sizeof(Scale);

// The scale of a block in every lane. A load of four bytes can broadcast by itself.
inline F32 block_scale(const uint8_t* block) {
  const U32 words = load<uint32_t>(block + kBlockBytes - 4) + U32{};
  return as<F32>(words >> 16 << kScaleShift);
}

inline void narrow(const float* values, int width, uint8_t* row) {
  for (int first = 0; first < width; first += kBlock, row += kBlockBytes) {
    float block[kBlock] = {};
    std::memcpy(block, values + first, sizeof(float) * smaller(kBlock, width - first));
    store(row + kBlock, quantize(block, kBlock, kKeyBias, row));
  }
}

inline void widen(const uint8_t* row, int width, float* values) {
  for (int first = 0; first < width; first += kBlock, row += kBlockBytes) {
    const float scale = block_scale(row)[0];
    for (int i = 0; i < kBlock; ++i) {
      values[first + i] = static_cast<float>(row[i] - kKeyBias) * scale;
    }
  }
  turn(values, padded(width));
}

template <int Rows>
MOE_KERNEL void score_rows(const RowList& list, int first, const float* columns) {
  const auto column = [&](int word, int v) {
    return load<I32>(columns + word * kListQueries + v * kLanes);
  };
  const auto each_sum = [&](auto body) {
    unroll<Rows>([&](int r) { unroll<kQueryVectors>([&](int v) { body(r, v); }); });
  };
  const uint8_t* rows[Rows];
  unroll<Rows>([&](int r) { rows[r] = list.rows[first + r]; });
  const int bytes = list.key_size / kBlock * kBlockBytes;
  for (int r = first + Rows; r < smaller(first + 2 * Rows, list.row_count); ++r) {
    for (int at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(list.rows[r] + at);
  }
  F32 totals[Rows][kQueryVectors];
  each_sum([&](int r, int v) { totals[r][v] = F32{}; });
  for (int at = 0, word = query_block(0); at < bytes; at += kBlockBytes, word += kQueryBlockWords) {
    I32 high[Rows][kQueryVectors];
    I32 low[Rows][kQueryVectors];
    each_sum([&](int r, int v) {
      high[r][v] = first_sums(column(word, v));
      low[r][v] = I32{};
    });
    for (int step = 0; step < kBlockSteps; ++step) {
      each_sum([&](int r, int v) {
        const U32 codes = for_dots(load<uint32_t>(rows[r] + at + 4 * step) + U32{});
        high[r][v] = add_dots(high[r][v], codes, column(word + digits_at(step, 0), v));
        low[r][v] = add_dots(low[r][v], codes, column(word + digits_at(step, 1), v));
      });
    }
    each_sum([&](int r, int v) {
      const F32 sums = to_float(shifted(high[r][v]) + low[r][v]);
      totals[r][v] = fma(sums, block_scale(rows[r] + at), totals[r][v]);
    });
  }
  each_sum([&](int r, int v) {
    store(list.scores + (first + r) * kListQueries + v * kLanes,
          totals[r][v] * as<F32>(column(0, v)));
  });
}

inline void score_list(const RowList& list) {
  constexpr int kRows = kQueryVectors == 1 ? 8 : 2;  // whose sums fit in the registers
  to_columns(list, query_words(list.key_size));
  in_even_runs<kRows>(list.row_count,
                      [&](int first, auto count) { score_rows<count>(list, first, list.scratch); });
}

// Writes what add_tile reads, for one block of 32 rows.
MOE_KERNEL inline void encode_weights(const float* weights, const uint8_t* const* rows, int at,
                                      int queries, float* words) {
  for (int first = 0; first < queries; first += kLanes) {
    F32 scaled[kPageTokens];
    I32 largest[4];
    for (I32& each : largest) each = splat(kLeastWeightBits);
    unroll<kPageTokens>([&](int r) {
      scaled[r] = load<F32>(weights + r * kListQueries + first) * block_scale(rows[r] + at);
      largest[r % 4] = larger_bits(largest[r % 4], scaled[r]);
    });
    unroll<3>([&](int i) { largest[3] = larger_bits(largest[3], as<F32>(largest[i])); });
    const F32 inverse = kLargestWeightCode / as<F32>(largest[3]);
    for (int step = 0; step < kBlockSteps; ++step) {
      U32 codes{};
      unroll<4>([&](int i) { codes |= weight_codes(scaled[4 * step + i], inverse) << 8 * i; });
      store(words + step * kListQueries + first, codes);
    }
    store(words + kBlockSteps * kListQueries + first,
          as<F32>(largest[3]) * (1 / kLargestWeightCode));
  }
}

MOE_KERNEL inline void gather_tile(const uint8_t* const* rows, int at, uint8_t* tile) {
  for (int step = 0; step < kBlockSteps; ++step) {
    for (int first = 0; first < kBlock; first += kLanes) {
      U32 codes{};
      unroll<4>([&](int i) { codes |= load_u8(rows[4 * step + i] + at + first) << 8 * i; });
      store(tile + 4 * (step * kBlock + first), codes ^ 0x80808080);
    }
  }
}

template <int Queries>
MOE_KERNEL void mix_tile(const uint8_t* tile, const float* weights, float* out, int out_stride,
                         bool resume) {
  RowSums<Queries> outputs(out, out_stride, resume);
  add_tile<1, kListQueries>(tile, nullptr, weights, outputs);
  outputs.write(out, out_stride);
}

inline void attend_list(const RowList& list, int value_offset, int value_size, float* partials) {
  const int stride = partial_floats(value_size);
  score_list(list);
  weigh_list(list, value_size, partials);
  // The last tile is filled up with its last row, at no weight.
  std::memset(list.scores + list.row_count * kListQueries, 0,
              sizeof(float) * (padded(list.row_count) - list.row_count) * kListQueries);
  for (int row = 0; row < list.row_count; row += kPageTokens) {
    const uint8_t* rows[kPageTokens];
    for (int r = 0; r < kPageTokens; ++r) rows[r] = list.rows[smaller(row + r, list.row_count - 1)];
    for (int dimension = 0; dimension < value_size; dimension += kBlock) {
      const int at = (value_offset + dimension) / kBlock * kBlockBytes;
      alignas(kCacheLine) float words[(kBlockSteps + 1) * kListQueries];
      alignas(kCacheLine) uint8_t tile[kTileBytes];
      encode_weights(list.scores + row * kListQueries, rows, at, list.query_count, words);
      gather_tile(rows, at, tile);
      in_even_runs<kQueries>(list.query_count, [&](int first, auto count) {
        mix_tile<count>(tile, words + first, partials + first * stride + dimension, stride,
                        row > 0);
      });
    }
  }
}

}  // namespace moe::kernels::MOE_ISA::q8
