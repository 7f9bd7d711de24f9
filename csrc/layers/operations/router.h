// Chooses each token's Experts, and their weights. Ties go to the lower id.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

struct Choice {
  int expert;
  float weight;
  int slot;  // set by the mixture
};

class Router {
 public:
  Router(const moe_mixture& description, const Parts& parts);

  void take_scratch(Arena& arena);
  bool wants_quantized_input() const { return moe::wants_quantized_input({linear_}); }
  // Gives top_k choices for each row.
  void route(const Compute& compute, const Batch& batch, const Activations& input,
             Choice* choices) const;

 private:
  static constexpr int kMostGroups = 64;

  enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

  static Scoring scoring_of(const moe_mixture& description);
  float merit(const float* scores, int expert) const {
    return scores[expert] + (choice_bias_ != nullptr ? choice_bias_->values[expert] : 0);
  }
  void score(const Compute& compute, float* logits) const;
  uint64_t best_groups(const float* scores) const;
  void take_best(const float* scores, Choice* chosen) const;
  void choose(const Compute& compute, const Place& place, float* logits, Choice* chosen) const;

  const Limits& limits_;
  int expert_count_;
  int top_k_;
  Scoring scoring_;
  bool renormalise_;
  float scale_;
  Linear linear_;
  const Vector* choice_bias_;
  const Vector* expert_scales_;
  moe_expert_groups groups_;
  const Integers* by_token_ = nullptr;

  Rows logits_;
};

}  // namespace moe
