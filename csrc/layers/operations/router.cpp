#include "layers/operations/router.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"
#include "support/floats.h"

namespace moe {

Router::Scoring Router::scoring_of(const moe_mixture& description) {
  const std::string name = text_of(description.scoring);
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  require(name == "sqrt_softplus", "a router's scoring is softmax, sigmoid or sqrt_softplus");
  return Scoring::kSqrtSoftplus;
}

Router::Router(const moe_mixture& description, const Parts& parts)
    : limits_(parts.limits),
      expert_count_(description.experts_count),
      top_k_(description.top_k),
      scoring_(scoring_of(description)),
      renormalise_(description.renormalise != 0),
      scale_(description.scale),
      linear_(parts.weights.add_linear(description.router, expert_count_, limits_.hidden_size)),
      choice_bias_(parts.weights.add_any_vector(description.choice_bias, expert_count_)) {
  constexpr int kMostExperts = 1 << 14;
  require(top_k_ >= 1 && top_k_ <= expert_count_ && expert_count_ <= kMostExperts,
          "a mixture needs 1 <= top_k <= Experts <= 16384");
  if (description.choices == nullptr) return;
  // A table of nothing but zeros was never filled in.
  const auto sound = [experts = expert_count_](std::span<const int64_t> table) {
    const auto [least, most] = std::minmax_element(table.begin(), table.end());
    return *least >= 0 && *most < experts && (*most > 0 || experts == 1);
  };
  by_token_ = parts.weights.add_integers(*description.choices,
                                         static_cast<size_t>(limits_.vocabulary_size) * top_k_,
                                         sound, "name the layer's Experts, and not only the first");
}

void Router::take_scratch(Arena& arena) {
  logits_ = Rows(arena, limits_.step_tokens, expert_count_);
}

void Router::score(const Compute& compute, float* logits) const {
  const int count = expert_count_;
  if (scoring_ == Scoring::kSoftmax) {
    std::fill(logits + count, logits + kernels::padded(count), -INFINITY);
    const float largest = compute.kernels.maximum(logits, count);
    multiply(logits, count, 1 / compute.kernels.exponentials(logits, count, largest, 1, logits));
  } else if (scoring_ == Scoring::kSigmoid) {
    std::transform(logits, logits + count, logits, sigmoid);
  } else {
    std::transform(logits, logits + count, logits,
                   [](float logit) { return std::sqrt(softplus(logit)); });
  }
}

// By insertion, which lets the lower id win a tie.
void Router::take_best(const float* scores, Choice* chosen) const {
  for (int expert = 0; expert < expert_count_; ++expert) {
    const float merit =
        scores[expert] + (choice_bias_ != nullptr ? choice_bias_->values[expert] : 0);
    int rank = std::min(expert, top_k_);
    for (; rank > 0 && merit > chosen[rank - 1].weight; --rank) {
      if (rank < top_k_) chosen[rank] = chosen[rank - 1];
    }
    if (rank < top_k_) chosen[rank] = {expert, merit, 0};
  }
}

void Router::choose(const Compute& compute, const Place& place, float* logits,
                    Choice* chosen) const {
  constexpr float kLeastTotal = 1e-20F;
  const bool finite = all_finite(logits, expert_count_);
  score(compute, logits);
  if (by_token_ == nullptr) {
    take_best(logits, chosen);
  } else {
    const size_t first = static_cast<size_t>(place.sequence->tokens()[place.position]) * top_k_;
    for (int rank = 0; rank < top_k_; ++rank) {
      chosen[rank].expert = static_cast<int>((*by_token_)[first + rank]);
    }
  }
  float total = kLeastTotal;
  for (int rank = 0; rank < top_k_; ++rank) total += logits[chosen[rank].expert];
  for (int rank = 0; rank < top_k_; ++rank) {
    const float weight = logits[chosen[rank].expert] / (renormalise_ ? total : 1) * scale_;
    // A broken router must spoil the output, where it is reported, and not merely lose a vote.
    chosen[rank].weight = finite ? weight : NAN;
  }
}

void Router::route(const Compute& compute, const Batch& batch, const Activations& input,
                   Choice* choices) const {
  project(compute, input, {0, batch.rows()}, {{linear_, logits_}});
  compute.pool.for_rows(batch.rows(), [&](int row) {
    choose(compute, batch.places[row], logits_[row], choices + row * top_k_);
  });
}

}  // namespace moe
