#include "layers/operations/router.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"
#include "support/floats.h"

namespace moe {
namespace {

// Keeps the `most` heaviest of what is offered, in order. The earlier wins a tie.
class Best {
 public:
  Best(Choice* kept, int most) : kept_(kept), most_(most) {}

  void offer(int number, float weight) {
    int rank = std::min(offered_++, most_);
    for (; rank > 0 && weight > kept_[rank - 1].weight; --rank) {
      if (rank < most_) kept_[rank] = kept_[rank - 1];
    }
    if (rank < most_) kept_[rank] = {number, weight, 0};
  }

 private:
  Choice* kept_;
  int most_;
  int offered_ = 0;
};

}  // namespace

Router::Scoring Router::scoring_of(const moe_mixture& description) {
  const std::string name = text_of(description.scoring);
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  require(name == "sqrt_softplus", "a router's scoring is softmax, sigmoid or sqrt_softplus");
  return Scoring::kSqrtSoftplus;
}

Router::Router(const moe_mixture& description, const Parts& parts)
    : limits_(parts.limits),
      spec_{
          .experts = description.experts_count,
          .top_k = description.top_k,
          .scoring = scoring_of(description),
          .renormalise = description.renormalise != 0,
          .scale = description.scale,
          .linear = parts.weights.add_linear(description.router, description.experts_count,
                                             limits_.hidden_size),
          .choice_bias =
              parts.weights.add_any_vector(description.choice_bias, description.experts_count),
          .expert_scales =
              parts.weights.add_any_vector(description.expert_scales, description.experts_count),
          .groups =
              description.groups != nullptr ? *description.groups : moe_expert_groups{1, 1, 1},
      } {
  constexpr int kMostExperts = 1 << 14;
  require(spec_.top_k >= 1 && spec_.top_k <= spec_.experts && spec_.experts <= kMostExperts,
          "a mixture needs 1 <= top_k <= Experts <= 16384");
  require(spec_.groups.top_k >= 1 && spec_.groups.top_k <= spec_.groups.count &&
              spec_.groups.count <= kMostGroups && spec_.experts % spec_.groups.count == 0,
          "Experts form up to 64 equal groups, of which at least one is chosen");
  const int group_size = spec_.experts / spec_.groups.count;
  require(spec_.top_k <= spec_.groups.top_k * group_size && spec_.groups.scored_by >= 1 &&
              spec_.groups.scored_by <= std::min(group_size, kMostGroups),
          "the groups of Experts are too small to choose from");
  if (description.choices == nullptr) return;
  // A table of nothing but zeros was never filled in.
  const auto sound = [experts = spec_.experts](std::span<const int64_t> table) {
    const auto [least, most] = std::minmax_element(table.begin(), table.end());
    return *least >= 0 && *most < experts && (*most > 0 || experts == 1);
  };
  spec_.by_token = parts.weights.add_integers(
      *description.choices, static_cast<size_t>(limits_.vocabulary_size) * spec_.top_k, sound,
      "name the layer's Experts, and not only the first");
}

void Router::take_scratch(Arena& arena) {
  logits_ = Rows(arena, limits_.step_tokens, spec_.experts);
}

void Router::score(const Compute& compute, float* logits) const {
  const int count = spec_.experts;
  if (spec_.scoring == Scoring::kSoftmax) {
    std::fill(logits + count, logits + kernels::padded(count), -INFINITY);
    const float largest = compute.kernels.maximum(logits, count);
    multiply(logits, count, 1 / compute.kernels.exponentials(logits, count, largest, 1, logits));
  } else if (spec_.scoring == Scoring::kSigmoid) {
    std::transform(logits, logits + count, logits, sigmoid);
  } else {
    std::transform(logits, logits + count, logits,
                   [](float logit) { return std::sqrt(softplus(logit)); });
  }
}

// A bit for each group that Experts may be chosen from.
uint64_t Router::best_groups(const float* scores) const {
  if (spec_.groups.top_k == spec_.groups.count) return ~uint64_t{0};
  const int size = spec_.experts / spec_.groups.count;
  Choice chosen[kMostGroups] = {};
  Choice leaders[kMostGroups] = {};
  Best best(chosen, spec_.groups.top_k);
  for (int group = 0; group < spec_.groups.count; ++group) {
    Best within(leaders, spec_.groups.scored_by);
    for (int i = group * size; i < (group + 1) * size; ++i) within.offer(i, merit(scores, i));
    float sum = 0;
    for (const Choice& leader : std::span(leaders, spec_.groups.scored_by)) sum += leader.weight;
    best.offer(group, sum);
  }
  uint64_t bits = 0;
  for (const Choice& group : std::span(chosen, spec_.groups.top_k))
    bits |= uint64_t{1} << group.expert;
  return bits;
}

void Router::take_best(const float* scores, Choice* chosen) const {
  const uint64_t groups = best_groups(scores);
  const int size = spec_.experts / spec_.groups.count;
  Best best(chosen, spec_.top_k);
  for (int group = 0; group < spec_.groups.count; ++group) {
    if ((groups >> group & 1) == 0) continue;
    for (int i = group * size; i < (group + 1) * size; ++i) best.offer(i, merit(scores, i));
  }
}

void Router::choose(const Compute& compute, const Place& place, float* logits,
                    Choice* chosen) const {
  constexpr float kLeastTotal = 1e-20F;
  const bool finite = all_finite(logits, spec_.experts);
  score(compute, logits);
  if (spec_.by_token == nullptr) {
    take_best(logits, chosen);
  } else {
    for (int rank = 0; rank < spec_.top_k; ++rank)
      chosen[rank].expert = expert_in_table(place, rank);
  }
  float total = kLeastTotal;
  for (int rank = 0; rank < spec_.top_k; ++rank) total += logits[chosen[rank].expert];
  for (int rank = 0; rank < spec_.top_k; ++rank) {
    float weight = logits[chosen[rank].expert] / (spec_.renormalise ? total : 1) * spec_.scale;
    if (spec_.expert_scales != nullptr) weight *= spec_.expert_scales->values[chosen[rank].expert];
    // A broken router must spoil the output, where it is reported, and not merely lose a vote.
    chosen[rank].weight = finite ? weight : NAN;
  }
}

void Router::route(const Compute& compute, const Batch& batch, const Activations& input,
                   Choice* choices) const {
  project(compute, input, {0, batch.rows()}, {{spec_.linear, logits_}});
  compute.pool.for_rows(batch.rows(), [&](int row) {
    choose(compute, batch.places[row], logits_[row], choices + row * spec_.top_k);
  });
}

}  // namespace moe
