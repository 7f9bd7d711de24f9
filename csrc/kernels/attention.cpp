// Attention over one span of a paged KV cache, and the merging of spans.
//
// A score is one chain over dimensions and an output one chain over positions. Spans start at
// fixed positions, and a position that a query cannot see adds an exact zero, so a query's result
// does not depend on the other queries of a call.
#include "kernels/listed_attention.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace {

template <class Kv>
void narrow_row(const float* values, int count, uint8_t* row) {
  float whole[kRowWidth] = {};
  if (count < kRowWidth) values = static_cast<float*>(std::memcpy(whole, values, 4 * count));
  for (int i = 0; i < kRowWidth; i += kLanes) {
    Kv::write(row + i * Kv::kBytes, load<F32>(values + i));
  }
}

template <class Kv>
MOE_KERNEL void store_kv(const float* key, const float* value, int head_size, int slot,
                         uint8_t* head) {
  for (int first = 0; first < head_size; first += kRowWidth) {
    const int count = smaller(kRowWidth, head_size - first);
    uint8_t narrowed[kRowBytes<Kv>];
    narrow_row<Kv>(key + first, count, narrowed);
    for (int i = 0; i < count; ++i) {
      std::memcpy(head + (first + i) * kRowBytes<Kv> + slot * Kv::kBytes, narrowed + i * Kv::kBytes,
                  Kv::kBytes);
    }
    narrow_row<Kv>(value + first, count, head + (head_size + first + slot) * kRowBytes<Kv>);
  }
}

// Rows of the cache, and the rows to fetch while they are multiplied.
struct Rows {
  const uint8_t* bytes;
  const uint8_t* upcoming;
  int count;
};

// For each query: out[0..32) = (resume ? out : 0) + sum over i of factors[i] * rows[i].
template <class Kv, int Queries>
MOE_KERNEL void combine_rows(Rows rows, const float* const* factors, float* out, int out_stride,
                             bool resume) {
  RowSums<Queries> sums(out, out_stride, resume);
  Prefetcher ahead(rows.upcoming);
  for (int i = 0; i < rows.count; ++i) {
    ahead.advance<kRowBytes<Kv>>();
    sums.template add<Kv>(rows.bytes + i * kRowBytes<Kv>, [&](int q) { return factors[q][i]; });
  }
  sums.write(out, out_stride);
}

// Turns each query's scores into weights, zero up to `length` where it cannot see.
void weigh_scores(const AttentionSpan& span, int length) {
  for (int q = 0; q < span.query_count; ++q) {
    float* scores = span.scores + q * kSpanTokens;
    float* totals = span.partials + q * partial_floats(span.head_size) + padded(span.head_size);
    totals[0] = hide_scores(span.visible[q], length, scores) ? row_maximum(scores, length) : 0;
    totals[1] = exponentials(scores, length, totals[0], 1, scores);
  }
}

// Adds one page's values to the outputs of some queries. None may touch a slot past its own end,
// which holds stale bytes or a draft's, since zero times those need not be zero.
template <class Kv, int Queries>
void mix_page(const AttentionSpan& span, int first_query, int page, Rows values, bool resume) {
  const int stride = partial_floats(span.head_size);
  const float* weights[Queries];
  int counts[Queries];
  int common = values.count;
  for (int q = 0; q < Queries; ++q) {
    weights[q] = span.scores + (first_query + q) * kSpanTokens + page * kPageTokens;
    counts[q] = smaller(kPageTokens, span.visible[first_query + q].end - page * kPageTokens);
    common = smaller(common, larger(counts[q], 0));
  }
  for (int dimension = 0; dimension < span.head_size; dimension += kRowWidth) {
    const uint8_t* rows = values.bytes + dimension * kRowBytes<Kv>;
    const uint8_t* upcoming = values.upcoming + dimension * kRowBytes<Kv>;
    float* out = span.partials + first_query * stride + dimension;
    combine_rows<Kv, Queries>({rows, upcoming, common}, weights, out, stride, resume);
    for (int q = 0; q < Queries && common < kPageTokens; ++q) {
      if (counts[q] <= common) continue;
      const float* rest = weights[q] + common;
      combine_rows<Kv, 1>({rows + common * kRowBytes<Kv>, upcoming, counts[q] - common}, &rest,
                          out + q * stride, stride, true);
    }
  }
}

template <class Kv>
void attend(const AttentionSpan& span) {
  const SeenPages seen = seen_pages(span);
  const int first_page = seen.first;
  const int pages = seen.end;
  const auto keys = [&](int page) { return span.pages[page] + span.head_offset; };
  const auto values = [&](int page) { return keys(page) + span.head_size * kRowBytes<Kv>; };

  for (int page = first_page; page < pages; ++page) {
    const uint8_t* upcoming = page + 1 < pages ? keys(page + 1) : values(first_page);
    in_even_runs<kAttentionQueries>(span.query_count, [&](int first, auto count) {
      float* scores = span.scores + first * kSpanTokens + page * kPageTokens;
      combine_rows<Kv, count>({keys(page), upcoming, span.head_size}, span.queries + first, scores,
                              kSpanTokens, false);
    });
  }

  weigh_scores(span, pages * kPageTokens);

  const uint8_t* next_span = keys(smaller(pages, span.page_count - 1));
  for (int page = first_page; page < pages; ++page) {
    const Rows rows{values(page), page + 1 < pages ? values(page + 1) : next_span, kPageTokens};
    in_even_runs<kAttentionQueries>(span.query_count, [&](int first, auto count) {
      mix_page<Kv, count>(span, first, page, rows, page > first_page);
    });
  }
}

template <class Kv>
void widen(const uint8_t* row, int width, float* values) {
  for (int i = 0; i < width; i += kLanes) store(values + i, Kv::read(row + i * Kv::kBytes));
}

// Keys are [dimension][position], and values [dimension / 32][position][dimension % 32]: both are
// rows of 32, which one loop multiplies.
template <class Kv>
HeadLayout head_layout(int head_size) {
  return {{{head_size, Kv::kBytes}, {padded(head_size) / kRowWidth, kRowBytes<Kv>}}};
}

template <class Kv>
constexpr KvFormat kv_format(const char* name) {
  return {
      .name = name,
      .group_bytes = kRowBytes<Kv>,
      .head_layout = head_layout<Kv>,
      .store = store_kv<Kv>,
      .attend = attend<Kv>,
      .narrow = narrow<Kv>,
      .widen = widen<Kv>,
      .score_list = score_list<Kv>,
      .attend_list = attend_list<Kv>,
  };
}

}  // namespace

std::span<const KvFormat> float_caches() {
  static constexpr KvFormat kFormats[] = {
      kv_format<KvFloat16>("f16"),
      kv_format<KvBfloat16>("bf16"),
      kv_format<KvFloat32>("f32"),
  };
  return kFormats;
}

MOE_KERNEL void merge_partials(float* totals, const float* partials, int count, int head_size) {
  const int width = padded(head_size);
  const int stride = partial_floats(head_size);
  // Each lane works out the factors of one query.
  for (int first = 0; first < count; first += kLanes) {
    const int queries = smaller(kLanes, count - first);
    float gaps[kLanes] = {};
    for (int q = 0; q < queries; ++q) {
      gaps[q] = -__builtin_fabsf(totals[(first + q) * stride + width] -
                                 partials[(first + q) * stride + width]);
    }
    float factors[kLanes];
    store(factors, exp(load<F32>(gaps)));
    for (int q = 0; q < queries; ++q) {
      float* total = totals + (first + q) * stride;
      const float* partial = partials + (first + q) * stride;
      if (partial[width + 1] == 0) continue;  // its query sees nothing of that span
      // By index, since a branch on this would often be mispredicted.
      const int keeps_largest = total[width] > partial[width];
      const float choices[] = {factors[q], 1, partial[width], total[width]};
      const float kept = choices[keeps_largest];
      const float added = choices[1 - keeps_largest];
      for (int i = 0; i < width; i += kLanes) {
        store(total + i, fma(load<F32>(partial + i), splat(added), load<F32>(total + i) * kept));
      }
      total[width] = choices[2 + keeps_largest];
      total[width + 1] = total[width + 1] * kept + partial[width + 1] * added;
    }
  }
}

}  // namespace moe::kernels::MOE_ISA
