#include "layers/mixers/indexer.h"

#include <bit>
#include <numeric>

#include "layers/mixers/listed_attention.h"
#include "layers/operations/products.h"

namespace moe {

using kernels::kListQueries;
using kernels::kSpanTokens;

Indexer::Indexer(const moe_indexer& description, const Parts& parts, int query_input_size)
    : limits_(parts.limits),
      kv_(parts.kv),
      heads_(checked_count(description.heads, "an indexer's heads")),
      top_k_(description.top_k),
      capacity_(2 * static_cast<size_t>(top_k_) + kSpanTokens),
      keys_(description.keys, parts),
      query_(parts.weights.add_linear(description.query, heads_ * keys_.size(), query_input_size)),
      head_weights_(
          parts.weights.add_any_linear(description.head_weights, heads_, limits_.hidden_size)),
      query_norm_(parts.weights.add_any_norm(description.query_norm, keys_.size())),
      rope_(parts.ropes.add(description.keys.rope, keys_.size())) {
  require(top_k_ >= 1 && top_k_ <= 1 << 16, "an indexer must keep from 1 to 65536 groups");
}

void Indexer::take_scratch(Arena& arena) {
  keys_.take_scratch(arena);
  queries_ = Rows(arena, limits_.step_tokens, heads_ * keys_.size());
  weights_ = Rows(arena, limits_.step_tokens, heads_);
  chosen_ = arena.take<int32_t>(static_cast<size_t>(limits_.step_tokens) * top_k_);
  ranks_ = arena.take<Rank>(limits_.threads * capacity_);
  scratch_ = arena.take<float>(limits_.threads * kListThreadFloats);
}

bool Indexer::wants_quantized_input() const {
  return keys_.wants_quantized_input() || moe::wants_quantized_input({head_weights_});
}

void Indexer::prepare_queries(const Compute& compute, int row) const {
  for (int head = 0; head < heads_; ++head) {
    float* query = queries_[row] + head * keys_.size();
    if (query_norm_.weight != nullptr) normalise(compute, query_norm_, query, keys_.size());
    rope_.rotate(row, query);
  }
  if (head_weights_.weight == nullptr) std::fill_n(weights_[row], heads_, 1.0F);
}

void Indexer::score(const Place& place, int row, int first, int count, int thread,
                    Rank* ranks) const {
  const uint8_t* keys[kSpanTokens];
  for (int i = 0; i < count; ++i) keys[i] = keys_.entry(place, first + i);
  float totals[kSpanTokens] = {};
  float* scores = scratch_ + thread * kListThreadFloats;
  for (int head = 0; head < heads_; head += kListQueries) {
    const int heads = std::min(kListQueries, heads_ - head);
    const float* queries[kListQueries];
    for (int q = 0; q < heads; ++q) queries[q] = queries_[row] + (head + q) * keys_.size();
    kv_.score_list({queries, heads, keys, count, keys_.size(), scores, scores + kListScoreFloats});
    for (int q = 0; q < heads; ++q) {
      const float weight = weights_[row][head + q];
      for (int i = 0; i < count; ++i) {
        totals[i] += weight * std::max(scores[i * kListQueries + q], 0.0F);
      }
    }
  }
  for (int i = 0; i < count; ++i) {
    // Floats order like these integers, and even a NaN has its place.
    const auto bits = std::bit_cast<uint32_t>(totals[i]);
    const uint32_t order = bits >> 31 != 0 ? ~bits : bits | 1U << 31;
    ranks[i] = Rank{order} << 32 | ~static_cast<uint32_t>(first + i);
  }
}

int Indexer::keep_best(Rank* ranks, int count) const {
  if (count <= top_k_) return count;
  std::nth_element(ranks, ranks + top_k_, ranks + count, std::greater<>());
  return top_k_;
}

// Leaves top_k_ ranks: the best of one part of the candidates.
void Indexer::search(const Place& place, int row, int part, int parts, int thread,
                     Rank* best) const {
  const int64_t entries = keys_.entries(place);
  const auto end = static_cast<int>(entries * (part + 1) / parts);
  int held = 0;
  for (auto first = static_cast<int>(entries * part / parts); first < end; first += kSpanTokens) {
    const int count = std::min(kSpanTokens, end - first);
    if (static_cast<size_t>(held) + count > capacity_) held = keep_best(best, held);
    score(place, row, first, count, thread, best + held);
    held += count;
  }
  std::fill(best + keep_best(best, held), best + top_k_, 0);
}

void Indexer::choose(int row, Rank* ranks, int count) const {
  keep_best(ranks, count);
  int32_t* chosen = chosen_ + static_cast<size_t>(row) * top_k_;
  std::transform(ranks, ranks + top_k_, chosen,
                 [](Rank rank) { return static_cast<int32_t>(~rank & INT32_MAX); });
  std::sort(chosen, chosen + top_k_);
}

void Indexer::enter(Projector& projector, const Activations& input,
                    const Activations& query_input) const {
  keys_.enter(projector, input);
  if (!projector.any([&](const Place& place) { return has_choice(place); })) return;
  projector.project(query_input, {{query_, queries_}});
  projector.project(input, {{head_weights_, weights_}});
}

void Indexer::mix(const Compute& compute, const Batch& batch) const {
  keys_.mix(compute, batch);
  const int rows = batch.rows();
  compute.pool.for_rows(rows, [&](int row) {
    int32_t* chosen = chosen_ + static_cast<size_t>(row) * top_k_;
    std::iota(chosen, chosen + count(batch.places[row]), 0);
  });
  if (std::none_of(batch.places.begin(), batch.places.end(),
                   [&](const Place& place) { return has_choice(place); })) {
    return;
  }
  compute.pool.for_rows(rows, [&](int row) { prepare_queries(compute, row); });
  encode_queries(compute, kv_, rows, queries_, {heads_, keys_.size(), keys_.size()});

  // With few tokens, threads share out each one's candidates.
  const int parts = std::max(1, compute.pool.size() / rows);
  compute.pool.run(rows * parts, [&](int piece, int thread) {
    const int row = piece / parts;
    if (!has_choice(batch.places[row])) return;
    search(batch.places[row], row, piece % parts, parts, thread, ranks(parts > 1 ? piece : thread));
    if (parts == 1) choose(row, ranks(thread), top_k_);
  });
  for (int row = 0; parts > 1 && row < rows; ++row) {
    if (!has_choice(batch.places[row])) continue;
    Rank* all = ranks(row * parts);
    for (int part = 1; part < parts; ++part) {
      std::copy_n(ranks(row * parts + part), top_k_, all + part * top_k_);
    }
    choose(row, all, parts * top_k_);
  }
}

}  // namespace moe
