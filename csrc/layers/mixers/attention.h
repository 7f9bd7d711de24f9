// Causal grouped-query attention: over every position, a window, or what an indexer chooses.
#pragma once

#include <optional>

#include "layers/mixers/indexer.h"
#include "layers/mixers/listed_attention.h"
#include "layers/mixers/paged_cache.h"

namespace moe {

class Attention final : public Mixer {
 public:
  Attention(const moe_attention& description, const Parts& parts);

  std::optional<AttentionSpec> as_attention() const override;
  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  void enter(Projector& projector, const Activations& input) const override;
  void mix(const Compute& compute, const Batch& batch) const override;
  void leave(Projector& projector, const Rows& output) const override;
  void remember(const Compute& compute, const Batch& batch, const Activations& input) override;
  void replay(const Compute& compute, const Batch& batch) override;

 private:
  struct Sparse {
    Indexer indexer;
    RowCache cache;  // each KV head's key, and then its value
    ListedAttention attention;
  };

  void prepare_heads(const Compute& compute, const Norm& norm, int row, float* values, int heads,
                     int stride) const;
  void store(const Compute& compute, const Place& place, int row) const;
  void attend_sparsely(const Compute& compute, const Batch& batch) const;

  const Limits& limits_;
  int origin_;
  int heads_;
  int kv_heads_;
  int head_size_;
  int query_stride_;  // a gate follows its query
  float scale_;
  bool norms_span_heads_;
  const Rope& rope_;
  Linear query_, key_, output_;
  Linear value_;  // empty if it is the key's
  Norm query_norm_, key_norm_;
  std::optional<Norm> value_norm_;
  std::optional<PagedCache> dense_;
  std::optional<Sparse> sparse_;

  Rows queries_, keys_, values_;
  Activations mixed_;
};

}  // namespace moe
