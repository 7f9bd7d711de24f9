// Multi-token prediction: one layer that reads a hidden state and the token after it.
//
// That pair is cached at the token's position and not the state's, so that no position's state
// depends on a later token and prefixes can be shared. The layer's own sequence thus starts at 1.
#pragma once

#include <optional>

#include "layers/heads/draft_head.h"
#include "layers/operations/products.h"
#include "layers/operations/row_cache.h"

namespace moe {

class MtpHead final : public DraftHead {
 public:
  MtpHead(const moe_mtp_head& description, const Parts& parts, const Borrowed& borrowed);

  void take_scratch(Arena& arena) override;
  int extra_columns() const override { return width_; }
  void remember(const Compute& compute, const Batch& batch, const Workspace& model) override;
  void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

 private:
  void store_hidden(const Compute& compute, const Batch& batch, const Rows& hidden) const;
  void gather(const Compute& compute, const Batch& batch, int first, int width) const;
  void join(const Compute& compute, const Batch& batch, const Workspace& workspace) const;

  const Limits& limits_;
  const kernels::KvFormat& kv_;
  Borrowed borrowed_;
  int width_;  // of all streams
  bool after_norm_;
  bool streams_share_norm_;
  int normalised_together_;
  Norm hidden_norm_, embedding_norm_;
  Linear embedding_;                     // or, if there is no `hidden_`, of both side by side
  std::optional<GroupedLinear> hidden_;  // the same matrix for each stream
  RowCache last_hidden_;                 // normalised

  Activations joined_;  // the embedding, and then the hidden state
};

}  // namespace moe
