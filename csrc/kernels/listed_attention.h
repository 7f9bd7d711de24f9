// Attention over a list of cached rows, for many heads that read the same ones.
//
// A row is one position's values in order, so any rows can be gathered, and a key can be its own
// value. Each lane holds one query: a score is one chain over dimensions, and an output or a sum
// of weights one chain over the list.
#pragma once

#include "kernels/cache_types.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kQueryVectors = kListQueries / kLanes;
// With its queries, as many sums as the registers hold.
inline constexpr int kRowsAtOnce = kQueryVectors == 1 ? 8 : kQueryVectors == 2 ? 6 : 4;

template <class Kv>
MOE_KERNEL void narrow(const float* values, int width, uint8_t* row) {
  for (int i = 0; i < width; i += kLanes) Kv::write(row + i * Kv::kBytes, load<F32>(values + i));
}

template <class Kv, int Rows>
MOE_KERNEL void score_some(const RowList& list, int first, const float* columns, float* widened) {
  for (int r = 0; r < Rows; ++r) {
    Prefetcher ahead(list.rows[smaller(first + Rows + r, list.row_count - 1)]);
    const uint8_t* row = list.rows[first + r];
    for (int i = 0; i < list.key_size; i += kRowWidth) {
      ahead.advance<kRowBytes<Kv>>();
      unroll<kRowVectors>([&](int v) {
        const int at = i + v * kLanes;
        store(widened + r * kWidenedStride + at, Kv::read(row + at * Kv::kBytes));
      });
    }
  }
  F32 sums[Rows][kQueryVectors] = {};
  for (int i = 0; i < list.key_size; ++i) {
    F32 queries[kQueryVectors];
    unroll<kQueryVectors>(
        [&](int v) { queries[v] = load<F32>(columns + i * kListQueries + v * kLanes); });
    unroll<Rows>([&](int r) {
      const F32 key = splat(widened[r * kWidenedStride + i]);
      unroll<kQueryVectors>([&](int v) { sums[r][v] = fma(queries[v], key, sums[r][v]); });
    });
  }
  unroll<Rows>([&](int r) {
    float* scores = list.scores + (first + r) * kListQueries;
    unroll<kQueryVectors>([&](int v) { store(scores + v * kLanes, sums[r][v]); });
  });
}

// Copies the queries to the scratch, so that each lane has one.
inline void to_columns(const RowList& list, int words) {
  float* columns = list.scratch;
  if (list.query_count < kListQueries)
    std::memset(columns, 0, sizeof(float) * words * kListQueries);
  for (int q = 0; q < list.query_count; ++q) {
    const float* query = list.queries[q];
    for (int i = 0; i < words; ++i) columns[i * kListQueries + q] = query[i];
  }
}

template <class Kv>
void score_list(const RowList& list) {
  float* columns = list.scratch;
  to_columns(list, list.key_size);
  in_even_runs<kRowsAtOnce>(list.row_count, [&](int first, auto count) {
    score_some<Kv, count>(list, first, columns, columns + kListQueries * kLargestHead);
  });
}

MOE_KERNEL inline void weigh_list(const RowList& list, int value_size, float* partials) {
  for (int first = 0; first < list.query_count; first += kLanes) {
    float* scores = list.scores + first;
    F32 largest = splat(-kInfinity);
    for (int r = 0; r < list.row_count; ++r) {
      largest = maximum(largest, load<F32>(scores + r * kListQueries));
    }
    F32 sum{};
    for (int r = 0; r < list.row_count; ++r) {
      const F32 weight = exp(load<F32>(scores + r * kListQueries) - largest);
      store(scores + r * kListQueries, weight);
      sum += weight;
    }
    for (int lane = 0; lane < smaller(kLanes, list.query_count - first); ++lane) {
      float* totals = partials + (first + lane) * partial_floats(value_size) + value_size;
      totals[0] = largest[lane];
      totals[1] = sum[lane];
    }
  }
}

// Thirty-two values of some queries' outputs, from some of the rows.
template <class Kv, int Queries>
MOE_KERNEL void mix_some(const uint8_t* const* rows, int count, size_t offset, const float* weights,
                         float* out, int out_stride, bool resume) {
  RowSums<Queries> sums(out, out_stride, resume);
  for (int r = 0; r < count; ++r) {
    sums.template add<Kv>(rows[r] + offset, [&](int q) { return weights[r * kListQueries + q]; });
  }
  sums.write(out, out_stride);
}

template <class Kv>
void attend_list(const RowList& list, int value_offset, int value_size, float* partials) {
  // So that rows whose addresses share a few cache sets still stay in L1 for every query.
  constexpr int kRunRows = 64;
  score_list<Kv>(list);
  weigh_list(list, value_size, partials);
  const int stride = partial_floats(value_size);
  for (int row = 0; row < list.row_count; row += kRunRows) {
    const int rows = smaller(kRunRows, list.row_count - row);
    for (int dimension = 0; dimension < value_size; dimension += kRowWidth) {
      in_even_runs<kAttentionQueries>(list.query_count, [&](int first, auto count) {
        mix_some<Kv, count>(list.rows + row, rows, (value_offset + dimension) * Kv::kBytes,
                            list.scores + row * kListQueries + first,
                            partials + first * stride + dimension, stride, row > 0);
      });
    }
  }
}

}  // namespace moe::kernels::MOE_ISA
