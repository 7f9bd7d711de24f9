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
  enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

  struct Spec {
    int experts;
    int top_k;
    Scoring scoring;
    bool renormalise;
    float scale;
    Linear linear;
    const Vector* choice_bias;
    const Vector* expert_scales;
    moe_expert_groups groups;
    const Integers* by_token = nullptr;  // a table that chooses in the scores' place
  };

  Router(const moe_mixture& description, const Parts& parts);

  const Spec& spec() const { return spec_; }
  void take_scratch(Arena& arena);
  bool wants_quantized_input() const { return moe::wants_quantized_input({spec_.linear}); }
  // Gives top_k choices for each row.
  void route(const Compute& compute, const Batch& batch, const Activations& input,
             Choice* choices) const;
  int expert_in_table(const Place& place, int rank) const {
    const size_t token = place.sequence->tokens()[place.position];
    return static_cast<int>((*spec_.by_token)[token * spec_.top_k + rank]);
  }

 private:
  static constexpr int kMostGroups = 64;

  static Scoring scoring_of(const moe_mixture& description);
  float merit(const float* scores, int expert) const {
    return scores[expert] + (spec_.choice_bias != nullptr ? spec_.choice_bias->values[expert] : 0);
  }
  void score(const Compute& compute, float* logits) const;
  uint64_t best_groups(const float* scores) const;
  void take_best(const float* scores, Choice* chosen) const;
  void choose(const Compute& compute, const Place& place, float* logits, Choice* chosen) const;

  const Limits& limits_;
  Spec spec_;
  Rows logits_;
};

}  // namespace moe
