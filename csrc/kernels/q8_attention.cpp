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

// `upcoming`, unless it is null, is fetched for as long as these keys and their scales are.
template <int Queries>
MOE_KERNEL void score_page(const uint8_t* head, const uint8_t* upcoming, int head_size,
                           const float* const* queries, float* scores) {
  const Offsets at(head_size);
  Prefetcher ahead(upcoming);
  if (upcoming != nullptr) ahead.advance<kScaleRowBytes>();
  for (int block = 0; block < at.blocks; ++block) {
    const uint8_t* keys = head + at.keys + block * kTileBytes;
    const int steps = smaller(kBlockSteps, head_size / 4 - block * kBlockSteps);
    const auto word = [&](int q, int index) {
      return splat(load<int32_t>(queries[q] + query_block(block) + index));
    };
    I32 sums[Queries][kBlockVectors];
    const auto each_sum = [&](auto body) {
      unroll<kBlockVectors>([&](int v) { unroll<Queries>([&](int q) { body(q, v); }); });
    };
    const auto add_digits = [&](int digit) {
      for (int step = 0; step < steps; ++step) {
        if (upcoming != nullptr) ahead.advance<kStepBytes / 2>();
        each_sum([&](int q, int v) {
          const U32 codes = for_dots(load<U32>(keys + step * kStepBytes + 4 * v * kLanes));
          sums[q][v] = add_dots(sums[q][v], codes, word(q, digits_at(step, digit)));
        });
      }
    };
    if (upcoming != nullptr) ahead.advance<kScaleRowBytes>();
    each_sum([&](int q, int v) { sums[q][v] = first_sums(word(q, 0)); });
    add_digits(0);
    each_sum([&](int q, int v) { sums[q][v] = shifted(sums[q][v]); });
    add_digits(1);
    F32 scales[kBlockVectors];
    unroll<kBlockVectors>([&](int v) {
      scales[v] = scales_at(head + block * kScaleRowBytes + v * kLanes * sizeof(Scale));
    });
    each_sum([&](int q, int v) {
      float* total = scores + q * kSpanTokens + v * kLanes;
      store(total, fma(to_float(sums[q][v]), scales[v], block == 0 ? F32{} : load<F32>(total)));
    });
  }
}

// For x <= 0, within 0.0001 of exp(x), which is far less than a weight's code is rounded by.
// Gives zero where a product with a scale could be subnormal.
F32 rough_exp(F32 x) {
  const F32 rounded = fma(x, splat(1.44269504F), splat(kRounder));
  const F32 rest = fma(rounded - kRounder, splat(-0.693147181F), x);
  constexpr float kTerms[] = {0.504963264F, 1.00016419F, 0.999928074F};
  F32 series = splat(0.165668423F);
  unroll<3>([&](auto term) { series = fma(series, rest, splat(kTerms[term])); });
  return x < -50.0F ? F32{} : series * as<F32>((as<U32>(rounded) + 127) << 23);
}

// Replaces each page of one query's scores with what mix_tile reads.
MOE_KERNEL void weigh_scores(const AttentionSpan& span, int q, SeenPages seen,
                             const F32* value_scales) {
  float* scores = span.scores + q * kSpanTokens;
  const int length = seen.end * kPageTokens;
  const bool sees_any = hide_scores(span.visible[q], length, scores);
  Reduction most(-kInfinity);
  most.over(length, [&](F32 so_far, int i) { return maximum(so_far, load<F32>(scores + i)); });
  const float shift = sees_any ? most.max() : 0;
  const float query_scale = span.queries[q][0];

  Reduction total(0);
  float largest[kSpanTokens / kPageTokens];
  for (int page = seen.first; page < seen.end; ++page) {
    I32 page_largest = splat(kLeastWeightBits);
    unroll<kBlockVectors>([&](int v) {
      float* at = scores + page * kPageTokens + v * kLanes;
      const F32 weights = rough_exp((load<F32>(at) - shift) * query_scale);
      total.parts[v % Reduction::kVectors] += weights;
      // A slot that the query cannot see may hold any scale.
      const F32 scaled = weights == 0 ? F32{} : weights * value_scales[page * kBlockVectors + v];
      store(at, scaled);
      page_largest = larger_bits(page_largest, scaled);
    });
    largest[page] = as<float>(max_lanes(page_largest));
  }
  float* totals = span.partials + q * partial_floats(span.head_size) + padded(span.head_size);
  totals[0] = shift * query_scale;
  totals[1] = total.sum();

  for (int page = seen.first; page < seen.end; ++page) {
    float* words = scores + page * kPageTokens;
    const F32 inverse = splat(kLargestWeightCode / largest[page]);
    unroll<kBlockVectors>([&](int v) {
      const U32 codes = weight_codes(load<F32>(words + v * kLanes), inverse);
      store_i8(reinterpret_cast<uint8_t*>(words) + v * kLanes, as<I32>(codes));
    });
    words[kBlockSteps] = largest[page] * (1 / kLargestWeightCode);
  }
}

void attend(const AttentionSpan& span) {
  const Offsets at(span.head_size);
  const SeenPages seen = seen_pages(span);
  const int count = seen.end - seen.first;
  const auto head = [&](int page) { return span.pages[page] + span.head_offset; };
  // The keys of each page are read, then their values, and then the next span's keys.
  const int lead = smaller(count, (kPrefetchBytes + at.values - 1) / at.values);
  const auto upcoming = [&](int page, bool values) -> const uint8_t* {
    page += lead;
    if (!values && page >= seen.end) return head(page - count) + at.values;
    return page < span.page_count ? head(page) + (values && page < seen.end ? at.values : 0)
                                  : nullptr;
  };

  F32 value_scales[kSpanTokens / kLanes];
  for (int page = seen.first; page < seen.end; ++page) {
    in_even_runs<kAttentionQueries>(span.query_count, [&](int first, auto queries) {
      score_page<queries>(head(page), first == 0 ? upcoming(page, false) : nullptr, span.head_size,
                          span.queries + first,
                          span.scores + first * kSpanTokens + page * kPageTokens);
    });
    for (int v = 0; v < kBlockVectors; ++v) {
      value_scales[page * kBlockVectors + v] =
          scales_at(head(page) + at.value_scales + v * kLanes * sizeof(Scale));
    }
  }

  const int stride = partial_floats(span.head_size);
  for (int q = 0; q < span.query_count; ++q) {
    weigh_scores(span, q, seen, value_scales);
    std::memset(span.partials + q * stride, 0, sizeof(float) * padded(span.head_size));
  }

  for (int page = seen.first; page < seen.end; ++page) {
    const uint8_t* next = upcoming(page, true);
    for (int block = 0; block < at.blocks; ++block) {
      in_even_runs<kAttentionQueries>(span.query_count, [&](int first, auto queries) {
        mix_tile<queries, kSpanTokens, 1>(
            head(page) + at.values + block * kTileBytes,
            first == 0 && next != nullptr ? next + block * kTileBytes : nullptr,
            span.scores + first * kSpanTokens + page * kPageTokens,
            span.partials + first * stride + block * kBlock, stride);
      });
    }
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
