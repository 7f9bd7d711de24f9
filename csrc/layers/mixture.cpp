#include "layers/mixture.h"

#include <algorithm>
#include <cmath>

namespace moe {

Mixture::Mixture(const moe_mixture& description, const Limits& limits, WeightSet& weights,
                 ExpertStore& store)
    : limits_(limits),
      expert_count_(description.expert_count),
      top_k_(description.top_k),
      router_(weights.add_linear(description.router, expert_count_, limits.hidden_size)),
      store_(store) {
  constexpr int kMostExperts = 1 << 14;
  require(description.experts != nullptr && top_k_ >= 1 && top_k_ <= expert_count_ &&
              expert_count_ <= kMostExperts,
          "a mixture needs 1 <= top_k <= Experts <= 16384");
  experts_ = store.add_layer({description.experts, static_cast<size_t>(expert_count_)},
                             limits.hidden_size);
}

void Mixture::take_scratch(Arena& arena) {
  const size_t slots = static_cast<size_t>(limits_.step_tokens) * top_k_;
  scores_ = Rows(arena, limits_.step_tokens, expert_count_);
  choices_ = arena.take<Choice>(slots);
  selections_ = arena.take<Selection>(expert_count_);
  slot_rows_ = arena.take<int32_t>(slots);
  wanted_ = arena.take<int>(expert_count_);
  routes_ = arena.take<Route>(expert_count_);
  slot_outputs_ = Rows(arena, slots, limits_.hidden_size);
  products_.take_scratch(arena, limits_, slots, experts_.width);
}

bool Mixture::wants_quantized_input() const {
  return experts_.wants_quantized_input || moe::wants_quantized_input({router_});
}

// The top k by insertion, which lets the lower id win a tie, then a softmax over those.
void Mixture::choose(const Compute& compute, int row) const {
  float* scores = scores_[row];
  Choice* chosen = choices_ + row * top_k_;
  bool finite = true;
  for (int expert = 0; expert < expert_count_; ++expert) {
    finite &= std::isfinite(scores[expert]);
    int rank = std::min(expert, top_k_);
    for (; rank > 0 && scores[expert] > chosen[rank - 1].weight; --rank) {
      if (rank < top_k_) chosen[rank] = chosen[rank - 1];
    }
    if (rank < top_k_) chosen[rank] = {expert, scores[expert], 0};
  }

  for (int rank = 0; rank < kernels::padded(top_k_); ++rank) {
    scores[rank] = rank < top_k_ ? chosen[rank].weight : -INFINITY;
  }
  const float total = compute.kernels.exponentials(scores, top_k_, scores[0], 1, scores);
  // A broken router must spoil the output, where it is reported, and not merely lose a vote.
  for (int rank = 0; rank < top_k_; ++rank) {
    chosen[rank].weight = finite ? scores[rank] / total : NAN;
  }
}

// A counting sort, which keeps each Expert's tokens in row order.
std::span<const int> Mixture::group_by_expert(int rows) const {
  const int slots = rows * top_k_;
  std::fill_n(selections_, expert_count_, Selection{0, 0, slot_rows_});
  for (int i = 0; i < slots; ++i) ++selections_[choices_[i].expert].count;
  size_t wanted = 0;
  for (int expert = 0, first = 0; expert < expert_count_; ++expert) {
    Selection& selection = selections_[expert];
    if (selection.count > 0) wanted_[wanted++] = expert;
    selection.first = first;
    first += std::exchange(selection.count, 0);
  }
  for (int i = 0; i < slots; ++i) {
    Selection& selection = selections_[choices_[i].expert];
    choices_[i].slot = selection.first + selection.count++;
    slot_rows_[choices_[i].slot] = i / top_k_;
  }
  return {wanted_, wanted};
}

void Mixture::run(const Compute& compute, const Batch& batch, const Activations& input,
                  const Rows& output) {
  project(compute, input, {0, batch.rows()}, {{router_, scores_}});
  compute.pool.for_rows(batch.rows(), [&](int row) { choose(compute, row); });

  store_.visit(experts_.index, group_by_expert(batch.rows()), [&](std::span<const Expert> wave) {
    std::transform(wave.begin(), wave.end(), routes_, [&](const Expert& expert) {
      return Route{expert.weights, selections_[expert.id]};
    });
    products_.run(compute, input, {routes_, wave.size()}, slot_outputs_);
  });

  compute.pool.for_rows(batch.rows(), [&](int row) {
    std::fill_n(output[row], kernels::padded(limits_.hidden_size), 0.0F);
    for (const Choice& choice : std::span(choices_ + row * top_k_, top_k_)) {
      compute.kernels.add_scaled(output[row], slot_outputs_[choice.slot], choice.weight,
                                 limits_.hidden_size);
    }
  });
}

}  // namespace moe
