// Drafts a whole block of tokens in one pass, from keys and values that it makes of the model's
// own residual: DFlash and DSpark.
#pragma once

#include "layers/heads/draft_head.h"

namespace moe {

class BlockHead final : public DraftHead {
 public:
  BlockHead(const moe_block_head& description, const Parts& parts, const Borrowed& borrowed);

  void take_own_scratch(Arena& arena) override;
  void take_scratch(Arena& arena) override;
  int extra_columns() const override { return static_cast<int>(taps_.size()) * size_; }
  int last_tap() const override { return *std::max_element(taps_.begin(), taps_.end()); }
  void tap(const Compute& compute, int rows, int layer, const Residual& residual) const override;
  void remember(const Compute& compute, const Batch& batch, const Workspace& model) override;
  void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) override;
  LogitShaping shaping(LogitShaping models) const override {
    return {shaping_.scale != 0 ? shaping_.scale : models.scale, shaping_.cap};
  }
  float refine(const Compute& compute, const Workspace& workspace, int row, int32_t previous,
               float* logits) const override;

 private:
  const Limits& limits_;
  Embedding embedding_;
  int size_;
  LogitShaping shaping_;  // with a scale of 0 for the model's
  std::vector<int> taps_;
  std::vector<bool> causal_;  // for each layer
  Linear context_;
  Norm context_norm_;
  const Matrix* markov_embedding_ = nullptr;
  Linear markov_head_, confidence_;

  Activations tapped_;    // only its blocks; the floats are in the residual
  Activations features_;  // a row's mixed streams, and then the Markov embedding
  Rows corrections_, chance_;
};

}  // namespace moe
