// Attention over a short window of tokens and a compressed past, in which one row is both the key
// and the value for every head.
#pragma once

#include <optional>

#include "layers/mixers/bottleneck.h"
#include "layers/mixers/indexer.h"
#include "layers/mixers/listed_attention.h"

namespace moe {

class CompressedAttention final : public Mixer {
 public:
  CompressedAttention(const moe_compressed_attention& description, const Parts& parts);

  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  void enter(Projector& projector, const Activations& input) const override;
  void mix(const Compute& compute, const Batch& batch) const override;
  void leave(Projector& projector, const Rows& output) const override;
  void remember(const Compute& compute, const Batch& batch, const Activations& input) override;
  void replay(const Compute& compute, const Batch& batch) override;

 private:
  void store(const Compute& compute, const Place& place, int row) const;
  void prepare_queries(const Compute& compute, int row) const;
  void attend(const Compute& compute, const Batch& batch) const;

  const Limits& limits_;
  int origin_;
  int heads_;
  int head_size_;
  int groups_;
  int group_size_;
  int window_;
  float scale_;
  const Rope& rope_;
  Bottleneck bottleneck_;
  Linear query_, key_value_, output_;
  Norm key_value_norm_;
  GroupedLinear group_outputs_;
  RowCache cache_;
  ListedAttention attention_;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;

  Rows keys_;
  Activations heads_in_place_;  // queries, and then outputs
  Activations grouped_;
};

}  // namespace moe
