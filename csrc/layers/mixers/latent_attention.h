// Attention whose keys and values are linear maps of one cached latent.
//
// They are never formed. Each head's key map is applied to its query instead, and its value map to
// its output, so all heads read the same rows.
#pragma once

#include <optional>

#include "layers/mixers/bottleneck.h"
#include "layers/mixers/listed_attention.h"
#include "layers/operations/row_cache.h"

namespace moe {

class LatentAttention final : public Mixer {
 public:
  LatentAttention(const moe_latent_attention& description, const Parts& parts);

  std::optional<AttentionSpec> as_attention() const override;
  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  void enter(Projector& projector, const Activations& input) const override;
  void mix(const Compute& compute, const Batch& batch) const override;
  void leave(Projector& projector, const Rows& output) const override;
  void remember(const Compute& compute, const Batch& batch, const Activations& input) override;

 private:
  void store(const Compute& compute, const Place& place, int row) const;
  Move rope_move() const;
  void turn_queries(int row) const;

  const Limits& limits_;
  int origin_;
  int heads_;
  int latent_size_;
  int key_size_;
  int value_size_;
  float scale_;
  const Rope& rope_;
  int row_size_;  // the latent, and the rope's key
  int query_size_;
  std::optional<Bottleneck> bottleneck_;
  Linear query_, latent_, output_;
  Norm latent_norm_;
  GroupedLinear key_maps_, value_maps_;
  RowCache cache_;
  ListedAttention attention_;

  Rows latents_;
  Activations queries_, absorbed_, mixed_;
};

}  // namespace moe
