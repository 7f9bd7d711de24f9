// EAGLE-3: one layer whose attention reads a token's embedding beside a feature of the position
// before. That is made from three of the model's layers, or is the head's own last output.
//
// As in MtpHead, the pair is cached at the token's position.
#pragma once

#include "layers/heads/draft_head.h"
#include "layers/operations/row_cache.h"

namespace moe {

class EagleHead final : public DraftHead {
 public:
  EagleHead(const moe_eagle_head& description, const Parts& parts, const Borrowed& borrowed);

  void take_own_scratch(Arena& arena) override;
  int extra_columns() const override { return std::max(taps_.width(), 2 * size_); }
  void remember(const Compute& compute, const Batch& batch, const Workspace& model) override;
  void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

 private:
  Activations wide(const Workspace& workspace) const;
  void store_features(const Compute& compute, const Batch& batch, const Rows& features) const;
  void join(const Compute& compute, const Batch& batch, const Activations& joined,
            const Rows& residual) const;

  const Limits& limits_;
  const kernels::KvFormat& kv_;
  int size_;
  Embedding embedding_;
  bool normed_residual_;
  bool after_norm_;
  std::vector<Norm> tap_norms_;  // each for an equal share of the taps
  Linear context_;
  Norm embedding_norm_;
  RowCache last_feature_;

  Activations wide_;  // only its blocks
};

}  // namespace moe
