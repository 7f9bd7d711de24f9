#include "layers/mixture.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "support/error.h"

namespace moe {

Mixture::Mixture(const moe_mixture& description, const Limits& limits, WeightSet& weights,
                 Experts& experts)
    : limits_(limits),
      expert_count_(description.expert_count),
      top_k_(description.top_k),
      router_(weights.add_linear(description.router, expert_count_, limits.hidden_size)),
      experts_(experts) {
  constexpr int kMostExperts = 1 << 14;
  require(description.experts != nullptr && top_k_ >= 1 && top_k_ <= expert_count_ &&
              expert_count_ <= kMostExperts,
          "a mixture needs 1 <= top_k <= Experts <= 16384");
  layer_ = experts.catalog.add_layer({description.experts, static_cast<size_t>(expert_count_)},
                                     limits.hidden_size);
}

void Mixture::take_scratch(Arena& arena) {
  const size_t slots = static_cast<size_t>(limits_.step_tokens) * top_k_;
  scores_ = Rows(arena, limits_.step_tokens, expert_count_);
  choices_ = arena.take<Choice>(slots);
  selections_ = arena.take<Selection>(expert_count_);
  slot_rows_ = arena.take<int32_t>(slots);
  demands_ = arena.take<Demand>(expert_count_);
  votes_ = arena.take<float>(expert_count_);
  guesses_ = arena.take<int>(expert_count_);
  routes_ = arena.take<Route>(expert_count_);
  slot_outputs_ = Rows(arena, slots, limits_.hidden_size);
  products_.take_scratch(arena, limits_, layer_.width, layer_.hidden);
}

bool Mixture::wants_quantized_input() const {
  return layer_.wants_quantized_input || router_wants_quantized_input();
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

void Mixture::route(const Compute& compute, int rows, const Activations& input) const {
  project(compute, input, {0, rows}, {{router_, scores_}});
  compute.pool.for_rows(rows, [&](int row) { choose(compute, row); });
}

void Mixture::guess(const Compute& compute, int rows, const Activations& input) const {
  route(compute, rows, input);
  std::fill_n(votes_, expert_count_, 0.0F);
  for (const Choice& choice : std::span(choices_, rows * top_k_)) {
    votes_[choice.expert] += choice.weight;
  }
  int* end = guesses_;
  for (int expert = 0; expert < expert_count_; ++expert) {
    if (votes_[expert] > 0) *end++ = layer_.first_key + expert;
  }
  std::sort(guesses_, end, [&](int first, int second) {
    return votes_[first - layer_.first_key] > votes_[second - layer_.first_key];
  });
  experts_.store->guess({guesses_, end});
}

// A counting sort, which keeps each Expert's tokens in row order.
std::span<const Demand> Mixture::group_by_expert(int rows) const {
  const int slots = rows * top_k_;
  std::fill_n(selections_, expert_count_, Selection{0, 0, slot_rows_});
  for (int i = 0; i < slots; ++i) ++selections_[choices_[i].expert].count;
  size_t wanted = 0;
  for (int expert = 0, first = 0; expert < expert_count_; ++expert) {
    Selection& selection = selections_[expert];
    if (selection.count > 0) demands_[wanted++] = {layer_.first_key + expert, selection.count};
    selection.first = first;
    first += std::exchange(selection.count, 0);
  }
  for (int i = 0; i < slots; ++i) {
    Selection& selection = selections_[choices_[i].expert];
    choices_[i].slot = selection.first + selection.count++;
    slot_rows_[choices_[i].slot] = i / top_k_;
  }
  return {demands_, wanted};
}

void Mixture::fail_users(const Batch& batch, int expert, const std::exception_ptr& cause) const {
  for (const Segment& segment : batch.segments) {
    const std::span choices(choices_ + segment.first_row * top_k_, segment.rows * top_k_);
    if (std::any_of(choices.begin(), choices.end(),
                    [&](const Choice& choice) { return choice.expert == expert; })) {
      batch.supervisor->fail(segment, cause);
    }
  }
}

void Mixture::run(const Compute& compute, const Batch& batch, const Activations& input,
                  const Rows& output) {
  route(compute, batch.rows(), input);

  const auto use = [&](std::span<const Expert> wave) {
    std::transform(wave.begin(), wave.end(), routes_, [&](const Expert& expert) {
      return Route{expert.weights, selections_[expert.key - layer_.first_key]};
    });
    products_.run(compute, input, {routes_, wave.size()}, slot_outputs_);
  };
  const auto lose = [&](int key, const std::exception_ptr& cause) {
    fail_users(batch, key - layer_.first_key, cause);
  };
  const auto wanted = [&] {
    return std::any_of(batch.segments.begin(), batch.segments.end(),
                       [&](const Segment& segment) { return batch.supervisor->wants(segment); });
  };
  experts_.store->visit({layer_, batch.rows(), group_by_expert(batch.rows())}, {use, lose, wanted});

  compute.pool.for_rows(batch.rows(), [&](int row) {
    std::fill_n(output[row], kernels::padded(limits_.hidden_size), 0.0F);
    for (const Choice& choice : std::span(choices_ + row * top_k_, top_k_)) {
      compute.kernels.add_scaled(output[row], slot_outputs_[choice.slot], choice.weight,
                                 limits_.hidden_size);
    }
  });
}

}  // namespace moe
