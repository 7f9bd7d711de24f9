// Attention over one span of a paged q8 cache, in integer products.
//
// Within a page, a head has a row of 32 scales for each block of its keys and one for its values,
// then its keys as [dimension / 4][position][dimension % 4], and then a tile for each block of its
// values. A value has one scale, so that it can be folded into the softmax's weights.
//
// Integer sums are exact, and a page that a query cannot see adds zero, so a query's result does
// not depend on the other queries of a call.
#include "kernels/q8_rows.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace q8 {
namespace {

constexpr int kScaleRowBytes = kPageTokens * sizeof(Scale);
constexpr int kSpanPages = kSpanTokens / kPageTokens;
constexpr int kWeighedQueries = kLanes == 16 ? 4 : 2;
constexpr int kStepBytes = 4 * kPageTokens;

struct Offsets {
  int blocks;
  int value_scales;
  int keys;
  int values;

  explicit Offsets(int head_size)
      : blocks(padded(head_size) / kBlock),
        value_scales(blocks * kScaleRowBytes),
        keys(value_scales + kScaleRowBytes),
        values(keys + head_size * kPageTokens) {}
};

HeadLayout head_layout(int head_size) {
  const int blocks = Offsets(head_size).blocks;
  return {{{blocks + 1, sizeof(Scale)}, {head_size / 4, 4}, {blocks, kBlock, 4}}};
}

void store_kv(const float* key, const float* value, int head_size, int slot, uint8_t* head) {
  const Offsets at(head_size);
  float values[kLargestHead];
  uint8_t codes[kLargestHead];
  uint8_t* scales = head + slot * sizeof(Scale);
  std::memcpy(values, key, sizeof(float) * head_size);
  for (int first = 0; first < head_size; first += kBlock, scales += kScaleRowBytes) {
    store(scales,
          quantize(values + first, smaller(kBlock, head_size - first), kKeyBias, codes + first));
  }
  for (int step = 0; step < head_size / 4; ++step) {
    std::memcpy(head + at.keys + step * kStepBytes + 4 * slot, codes + 4 * step, 4);
  }

  for (int i = 0; i < padded(head_size); ++i) values[i] = i < head_size ? value[i] : 0;
  store(scales, quantize(values, padded(head_size), 0, codes));
  uint8_t* column = head + at.values + slot / 4 * kStepBytes + slot % 4;
  for (int i = 0; i < padded(head_size); ++i) {
    column[i / kBlock * kTileBytes + i % kBlock * 4] = codes[i];
  }
}

template <int Queries>
MOE_KERNEL void score_page(const uint8_t* head, bool fetches_values, int head_size,
                           const float* const* queries, float* scores) {
  const Offsets at(head_size);
  Prefetcher ahead(head + at.values);
  F32 totals[Queries][kBlockVectors];
  const auto each_sum = [&](auto body) {
    unroll<kBlockVectors>([&](int v) { unroll<Queries>([&](int q) { body(q, v); }); });
  };
  each_sum([&](int q, int v) { totals[q][v] = F32{}; });
  for (int block = 0; block < at.blocks; ++block) {
    const uint8_t* keys = head + at.keys + block * kTileBytes;
    const int steps = smaller(kBlockSteps, head_size / 4 - block * kBlockSteps);
    const auto word = [&](int q, int index) {
      return splat(load<int32_t>(queries[q] + query_block(block) + index));
    };
    I32 sums[Queries][kBlockVectors];
    const auto add_digits = [&](int digit) {
      for (int step = 0; step < steps; ++step) {
        if (fetches_values) ahead.advance<kStepBytes / 2>();
        each_sum([&](int q, int v) {
          const U32 codes = for_dots(load<U32>(keys + step * kStepBytes + 4 * v * kLanes));
          sums[q][v] = add_dots(sums[q][v], codes, word(q, digits_at(step, digit)));
        });
      }
    };
    each_sum([&](int q, int v) { sums[q][v] = first_sums(word(q, 0)); });
    add_digits(0);
    each_sum([&](int q, int v) { sums[q][v] = shifted(sums[q][v]); });
    add_digits(1);
    F32 scales[kBlockVectors];
    unroll<kBlockVectors>([&](int v) {
      scales[v] = scales_at(head + block * kScaleRowBytes + v * kLanes * sizeof(Scale));
    });
    each_sum(
        [&](int q, int v) { totals[q][v] = fma(to_float(sums[q][v]), scales[v], totals[q][v]); });
  }
  each_sum([&](int q, int v) { store(scores + q * kSpanTokens + v * kLanes, totals[q][v]); });
}

// Replaces each x with 2 to the power of `x * factor`, within 0.0001 of it, which is far less than
// a weight's code is rounded by.
template <int Count>
void rough_powers_of_two(F32 (&x)[Count], const F32 (&factors)[Count]) {
  constexpr float kTerms[] = {0.242611122F, 0.693260985F, 0.999928074F};
  F32 rounded[Count];
  F32 series[Count];
  unroll<Count>([&](int i) { rounded[i] = fma(x[i], factors[i], splat(kRounder)); });
  unroll<Count>([&](int i) { x[i] = fma(x[i], factors[i], kRounder - rounded[i]); });
  unroll<Count>([&](int i) { series[i] = splat(0.0551716691F); });
  unroll<3>([&](auto term) {
    unroll<Count>([&](int i) { series[i] = fma(series[i], x[i], splat(kTerms[term])); });
  });
  unroll<Count>([&](int i) { x[i] = as<F32>(as<U32>(series[i]) + (as<U32>(rounded[i]) << 23)); });
}

// The largest of each run of `Length`. This takes fewer shuffles than one run after another.
template <int Length>
void largest_of_runs(const int32_t* values, float* largest) {
  if constexpr (Length == 1) {
    std::memcpy(largest, values, kSpanPages * sizeof(float));
  } else {
    int32_t halved[kSpanPages * Length / 2];
    for (int i = 0; i < kSpanPages * Length / 2; ++i) {
      halved[i] = larger(values[2 * i], values[2 * i + 1]);
    }
    largest_of_runs<Length / 2>(halved, largest);
  }
}

// Some queries' scores, which lack their queries' scales. One query alone is a chain of steps that
// wait for each other, so several go side by side.
template <int Queries>
struct Scores {
  static constexpr int kParts = Reduction::kVectors;
  using LaneLargest = int32_t[Queries][kSpanPages * kLanes];

  float* values;
  SeenPages seen;

  float* at(int q, int page, int v) const {
    return values + q * kSpanTokens + page * kPageTokens + v * kLanes;
  }

  void find_largest(const Visible* visible, float* largest) const {
    bool sees_any[Queries];
    for (int q = 0; q < Queries; ++q) {
      sees_any[q] = hide_scores(visible[q], seen.end * kPageTokens, at(q, 0, 0));
    }
    Reduction most[Queries];
    unroll<Queries>([&](int q) { most[q] = Reduction(-kInfinity); });
    for (int page = seen.first; page < seen.end; ++page) {
      unroll<Queries * kParts>([&](int i) {
        const int q = i / kParts;
        const int v = i % kParts;
        const F32 pair = maximum(load<F32>(at(q, page, v)), load<F32>(at(q, page, v + kParts)));
        most[q].parts[v] = maximum(most[q].parts[v], pair);
      });
    }
    unroll<Queries>([&](int q) { largest[q] = sees_any[q] ? most[q].max() : 0; });
  }

  // Makes each score a weight times its value's scale, and adds the weights up.
  void weigh(const float* const* queries, const float* shifts, const F32* value_scales,
             Reduction* sums, LaneLargest& largest) const {
    constexpr float kLog2E = 1.44269504F;
    // A smaller weight is zero, since its product with a scale could be subnormal.
    constexpr float kLeastExponent = -50;
    float least[Queries];
    F32 factors[Queries];
    unroll<Queries>([&](int q) {
      least[q] = kLeastExponent / queries[q][0];
      factors[q] = splat(queries[q][0] * kLog2E);
    });
    for (int page = 0; page < kSpanPages; ++page) {
      I32 page_largest[Queries];
      unroll<Queries>([&](int q) { page_largest[q] = splat(kLeastWeightBits); });
      if (seen.first <= page && page < seen.end) {
        unroll<kBlockVectors>([&](int v) {
          F32 below[Queries];
          F32 weights[Queries];
          unroll<Queries>(
              [&](int q) { weights[q] = below[q] = load<F32>(at(q, page, v)) - shifts[q]; });
          rough_powers_of_two(weights, factors);
          const F32 scales = value_scales[page * kBlockVectors + v];
          unroll<Queries>([&](int q) {
            const F32 weight = below[q] < least[q] ? F32{} : weights[q];
            sums[q].parts[v % kParts] += weight;
            // A slot that the query cannot see may hold any scale.
            const F32 scaled = below[q] < least[q] ? F32{} : weight * scales;
            store(at(q, page, v), scaled);
            page_largest[q] = larger_bits(page_largest[q], scaled);
          });
        });
      }
      unroll<Queries>([&](int q) { store(largest[q] + page * kLanes, page_largest[q]); });
    }
  }

  // Replaces each page of weights with what add_tile reads.
  void encode(const LaneLargest& lane_largest) const {
    float scales[Queries][kSpanPages];
    float inverses[Queries][kSpanPages];
    unroll<Queries>([&](int q) {
      largest_of_runs<kLanes>(lane_largest[q], scales[q]);
      for (int page = 0; page < kSpanPages; ++page) {
        inverses[q][page] = kLargestWeightCode / scales[q][page];
        scales[q][page] *= 1 / kLargestWeightCode;
      }
    });
    for (int page = seen.first; page < seen.end; ++page) {
      unroll<Queries>([&](int q) {
        unroll<kBlockVectors>([&](int v) {
          const U32 codes = weight_codes(load<F32>(at(q, page, v)), splat(inverses[q][page]));
          store_i8(reinterpret_cast<uint8_t*>(at(q, page, 0)) + v * kLanes, as<I32>(codes));
        });
        at(q, page, 0)[kBlockSteps] = scales[q][page];
      });
    }
  }
};

template <int Queries>
MOE_KERNEL void weigh_scores(const AttentionSpan& span, int first_query, SeenPages seen,
                             const F32* value_scales) {
  const Scores<Queries> scores{span.scores + first_query * kSpanTokens, seen};
  float shifts[Queries];
  Reduction sums[Queries];
  typename Scores<Queries>::LaneLargest lane_largest;
  scores.find_largest(span.visible + first_query, shifts);
  scores.weigh(span.queries + first_query, shifts, value_scales, sums, lane_largest);
  unroll<Queries>([&](int q) {
    float* totals =
        span.partials + (first_query + q) * partial_floats(span.head_size) + padded(span.head_size);
    totals[0] = shifts[q] * span.queries[first_query + q][0];
    totals[1] = sums[q].sum();
  });
  scores.encode(lane_largest);
}

// One block of some queries' outputs. The first queries fetch the next span's keys meanwhile.
template <int Queries>
MOE_KERNEL void mix_block(const AttentionSpan& span, SeenPages seen, int first_query, int block) {
  const Offsets at(span.head_size);
  const int stride = partial_floats(span.head_size);
  float* out = span.partials + first_query * stride + block * kBlock;
  RowSums<Queries> outputs(out, stride, false);
  for (int page = seen.first; page < seen.end; ++page) {
    const uint8_t* upcoming = nullptr;
    if (first_query == 0 && page + kSpanPages < span.page_count) {
      const uint8_t* next = span.pages[page + kSpanPages] + span.head_offset;
      __builtin_prefetch(next + block * kScaleRowBytes);
      upcoming = next + at.keys + block * kTileBytes;
    }
    add_tile<kSpanTokens, 1>(span.pages[page] + span.head_offset + at.values + block * kTileBytes,
                             upcoming, span.scores + first_query * kSpanTokens + page * kPageTokens,
                             outputs);
  }
  outputs.write(out, stride);
}

void attend(const AttentionSpan& span) {
  const Offsets at(span.head_size);
  const SeenPages seen = seen_pages(span);
  const auto head = [&](int page) { return span.pages[page] + span.head_offset; };
  for (int page = seen.first; page < seen.end; ++page) {
    __builtin_prefetch(head(page) + at.value_scales);
    in_even_runs<kQueries>(span.query_count, [&](int first, auto queries) {
      score_page<queries>(head(page), first == 0, span.head_size, span.queries + first,
                          span.scores + first * kSpanTokens + page * kPageTokens);
    });
  }

  F32 value_scales[kSpanTokens / kLanes];
  for (int page = seen.first; page < seen.end; ++page) {
    for (int v = 0; v < kBlockVectors; ++v) {
      value_scales[page * kBlockVectors + v] =
          scales_at(head(page) + at.value_scales + v * kLanes * sizeof(Scale));
    }
  }
  in_even_runs<kWeighedQueries>(span.query_count, [&](int first, auto queries) {
    weigh_scores<queries>(span, first, seen, value_scales);
  });

  for (int block = 0; block < at.blocks; ++block) {
    in_even_runs<kQueries>(span.query_count, [&](int first, auto queries) {
      mix_block<queries>(span, seen, first, block);
    });
  }
}

}  // namespace
}  // namespace q8

const KvFormat kQ8Cache = {
    .name = "q8",
    .group_bytes = q8::kBlockBytes,
    .head_size_step = 4,
    .head_layout = q8::head_layout,
    .store = q8::store_kv,
    .attend = q8::attend,
    .narrow = q8::narrow,
    .widen = q8::widen,
    .score_list = q8::score_list,
    .attend_list = q8::attend_list,
    .encode_query = q8::encode_query,
    .decode_output = q8::turn,
};

}  // namespace moe::kernels::MOE_ISA
