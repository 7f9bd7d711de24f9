// Drafts a whole block of tokens in one pass, from keys and values that it makes of the model's
// own residual: DFlash and DSpark.
#pragma once

#include <optional>

#include "layers/heads/block_convolution.h"
#include "layers/heads/draft_head.h"
#include "layers/heads/selector.h"

namespace moe {

class BlockHead final : public DraftHead {
 public:
  BlockHead(const moe_block_head& description, const Parts& parts, const Borrowed& borrowed);

  void take_own_scratch(Arena& arena) override;
  void take_scratch(Arena& arena) override;
  void remember(const Compute& compute, const Batch& batch, const Workspace& model) override;
  void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) override;
  float refine(const Compute& compute, const Workspace& workspace, int row, int32_t previous,
               float* logits) const override;

 private:
  void add_markov(const moe_markov& markov, WeightSet& weights);
  float apply_markov(const Compute& compute, const Workspace& workspace, int row, int32_t previous,
                     float* logits) const;

  const Limits& limits_;
  Embedding embedding_;
  int size_;
  std::vector<bool> causal_;  // for each layer
  Linear context_;
  Norm context_norm_;
  std::vector<BlockConvolution> convolutions_;  // for each sublayer, or none
  std::optional<Selector> selector_;
  const Matrix* markov_embedding_ = nullptr;
  Linear markov_head_, confidence_;
  bool confidence_after_norm_ = false;

  Activations tapped_;    // only its blocks; the floats are in the residual
  Activations features_;  // a row's hidden state, and then the Markov embedding
  Rows corrections_, chance_, convolution_weights_;
};

}  // namespace moe
