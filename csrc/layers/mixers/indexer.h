// Chooses, for each token, the groups of earlier tokens that attention will read.
//
// Candidates are ranked by score and then by the lower index. That order is total, so the choice
// does not depend on how the candidates were shared among threads.
#pragma once

#include "layers/mixers/compressor.h"

namespace moe {

class Indexer {
 public:
  Indexer(const moe_indexer& description, const Parts& parts, int query_input_size);

  const Compressor& keys() const { return keys_; }
  int ratio() const { return keys_.ratio(); }
  void take_scratch(Arena& arena);
  bool wants_quantized_input() const;
  bool wants_quantized_query_input() const { return moe::wants_quantized_input({query_}); }
  // The owning mixer calls these from its own `enter` and `mix`.
  void enter(Projector& projector, const Activations& input, const Activations& query_input) const;
  void mix(const Compute& compute, const Batch& batch) const;

  int count(const Place& place) const { return std::min(top_k_, keys_.entries(place)); }
  // The groups chosen for a row, in rising order.
  const int32_t* chosen(int row) const { return chosen_ + static_cast<size_t>(row) * top_k_; }

 private:
  using Rank = uint64_t;  // the larger is the better; 0 is no candidate

  bool has_choice(const Place& place) const { return keys_.entries(place) > top_k_; }
  Rank* ranks(int slot) const { return ranks_ + slot * capacity_; }
  void prepare_queries(const Compute& compute, int row) const;
  void score(const Place& place, int row, int first, int count, int thread, Rank* ranks) const;
  int keep_best(Rank* ranks, int count) const;
  void search(const Place& place, int row, int part, int parts, int thread, Rank* best) const;
  void choose(int row, Rank* ranks, int count) const;

  const Limits& limits_;
  const kernels::KvFormat& kv_;
  int heads_;
  int top_k_;
  size_t capacity_;
  Compressor keys_;
  Linear query_, head_weights_;
  Norm query_norm_;
  const Rope& rope_;

  Rows queries_, weights_;
  int32_t* chosen_ = nullptr;
  Rank* ranks_ = nullptr;  // `capacity_` for each thread
  float* scratch_ = nullptr;
};

}  // namespace moe
