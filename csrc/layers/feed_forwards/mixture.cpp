#include "layers/feed_forwards/mixture.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "layers/operations/finite.h"
#include "layers/operations/scalars.h"

namespace moe {

Mixture::Mixture(const moe_mixture& description, const Parts& parts)
    : limits_(parts.limits),
      expert_count_(description.experts_count),
      top_k_(description.top_k),
      router_(description, parts),
      is_routed_apart_(description.router_input != nullptr),
      latent_(description.latent == nullptr
                  ? std::nullopt
                  : std::optional(ExpertLatent(*description.latent, parts))),
      expert_size_(latent_ ? latent_->size() : limits_.hidden_size),
      experts_(parts.experts),
      layer_(experts_.catalog.add_layer(listed(description.experts, expert_count_), expert_size_)),
      shared_gate_(parts.weights.add_any_linear(description.shared_gate, 1, limits_.hidden_size)),
      products_(gating_of(description.experts[0])) {
  for (const moe_feed_forward& expert : listed(description.experts, expert_count_)) {
    require(gating_of(expert) == gating_of(description.experts[0]),
            "the Experts of a mixture must have one activation");
  }
  if (description.shared != nullptr) shared_.emplace(*description.shared, parts);
}

void Mixture::take_scratch(Arena& arena) {
  const size_t slots = static_cast<size_t>(limits_.step_tokens) * top_k_;
  router_.take_scratch(arena);
  if (shared_) shared_->take_scratch(arena);
  if (latent_) latent_->take_scratch(arena);
  shared_gates_ = Rows(arena, limits_.step_tokens, 1);
  choices_ = arena.take<Choice>(slots);
  selections_ = arena.take<Selection>(expert_count_);
  slot_rows_ = arena.take<int32_t>(slots);
  demands_ = {arena.take<Demand>(expert_count_), size_t{0}};
  is_elsewhere_ = arena.take<bool>(expert_count_);
  votes_ = arena.take<float>(expert_count_);
  prefetch_keys_ = arena.take<int>(expert_count_);
  routes_ = arena.take<Route>(expert_count_);
  slot_outputs_ = Rows(arena, slots, expert_size_);
  products_.take_scratch(arena, limits_, layer_.width, expert_size_, layer_.hidden);
}

bool Mixture::wants_quantized_input() const {
  return (latent_ ? latent_->wants_quantized_input() : layer_.wants_quantized_input) ||
         router_wants_quantized_input() || moe::wants_quantized_input({shared_gate_}) ||
         (shared_ && shared_->wants_quantized_input());
}

void Mixture::prefetch(const Compute& compute, const Batch& batch, const Activations& input) const {
  route(compute, batch, input);
  std::fill_n(votes_, expert_count_, 0.0F);
  for (const Choice& choice : std::span(choices_, batch.rows() * top_k_)) {
    votes_[choice.expert] += choice.weight;
  }
  int* end = prefetch_keys_;
  for (int expert = 0; expert < expert_count_; ++expert) {
    const int key = layer_.first_key + expert;
    if (votes_[expert] > 0 && !(is_held_ && is_held_(key, batch.rows()))) *end++ = key;
  }
  std::sort(prefetch_keys_, end, [&](int first, int second) {
    return votes_[first - layer_.first_key] > votes_[second - layer_.first_key];
  });
  experts_.store->prefetch({prefetch_keys_, end});
}

// A counting sort, which keeps each Expert's tokens in row order.
void Mixture::group_by_expert(int rows) {
  const int slots = rows * top_k_;
  std::fill_n(selections_, expert_count_, Selection{0, 0, slot_rows_});
  // A table may give a token the same Expert twice, and both then share one slot.
  const auto first_use = [&](int i) {
    int first = i - i % top_k_;
    while (choices_[first].expert != choices_[i].expert) ++first;
    return first;
  };
  for (int i = 0; i < slots; ++i)
    selections_[choices_[i].expert].count += first_use(i) == i ? 1 : 0;
  Demand* end = demands_.data();
  for (int expert = 0, first = 0; expert < expert_count_; ++expert) {
    Selection& selection = selections_[expert];
    if (selection.count > 0) *end++ = {layer_.first_key + expert, selection.count};
    selection.first = first;
    first += std::exchange(selection.count, 0);
  }
  for (int i = 0; i < slots; ++i) {
    Selection& selection = selections_[choices_[i].expert];
    const int first = first_use(i);
    choices_[i].slot = first == i ? selection.first + selection.count++ : choices_[first].slot;
    slot_rows_[choices_[i].slot] = i / top_k_;
  }
  demands_ = {demands_.data(), end};
  experts_.store->count(demands_);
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

// Writes the shared Expert's term to the output. The routed Experts' terms are added later.
void Mixture::run_shared(const Compute& compute, const Batch& batch, const Activations& input,
                         const Rows& output) {
  shared_->run(compute, batch, input, output);
  if (shared_gate_.weight == nullptr) return;
  project(compute, input, {0, batch.rows()}, {{shared_gate_, shared_gates_}});
  compute.pool.for_rows(batch.rows(), [&](int row) {
    multiply(output[row], limits_.hidden_size, sigmoid(shared_gates_[row][0]));
  });
}

void Mixture::run_demands(const Compute& compute, const Batch& batch, const Activations& input,
                          Takes takes, bool with_shared, const Rows& output) {
  const Activations& expert_input = latent_ ? latent_->enter(compute, batch.rows(), input) : input;
  const Rows& sums = latent_ ? expert_input.floats : output;
  const auto meanwhile = [&] {
    if (with_shared) run_shared(compute, batch, input, output);
  };
  const auto use = [&](std::span<const Expert> wave) {
    Route* end = routes_;
    for (const Expert& expert : wave) {
      const int number = expert.key - layer_.first_key;
      is_elsewhere_[number] = takes(expert, selections_[number].count);
      if (!is_elsewhere_[number]) *end++ = {expert.weights, selections_[number]};
    }
    products_.run(compute, expert_input, {routes_, end}, slot_outputs_);
  };
  const auto lose = [&](int key, const std::exception_ptr& cause) {
    fail_users(batch, key - layer_.first_key, cause);
  };
  const auto wanted = [&] {
    return std::any_of(batch.segments.begin(), batch.segments.end(),
                       [&](const Segment& segment) { return batch.supervisor->wants(segment); });
  };
  experts_.store->visit({layer_, batch.rows(), demands_}, {meanwhile, use, lose, wanted});

  compute.pool.for_rows(batch.rows(), [&](int row) {
    if (!with_shared) std::fill_n(output[row], kernels::padded(limits_.hidden_size), 0.0F);
    if (latent_) std::fill_n(sums[row], kernels::padded(expert_size_), 0.0F);
    for (const Choice& choice : std::span(choices_ + row * top_k_, top_k_)) {
      if (is_elsewhere_[choice.expert]) continue;
      compute.kernels.add_scaled(sums[row], slot_outputs_[choice.slot], choice.weight,
                                 expert_size_);
    }
  });
  if (latent_) latent_->leave(compute, batch.rows(), output);
}

int Mixture::adopt(int rows, const Choice* choices) {
  std::fill_n(is_elsewhere_, expert_count_, false);
  std::copy_n(choices, rows * top_k_, choices_);
  for (const Choice& choice : std::span(choices_, rows * top_k_)) {
    is_elsewhere_[choice.expert] = choice.slot != 0;
  }
  group_by_expert(rows);
  const auto end = std::remove_if(demands_.begin(), demands_.end(), [&](const Demand& demand) {
    return is_elsewhere_[demand.key - layer_.first_key];
  });
  const auto count = static_cast<int>(demands_.end() - end);
  demands_ = {demands_.begin(), end};
  return count;
}

void Mixture::run(const Compute& compute, const Batch& batch, const Activations& input,
                  const Rows& output) {
  if (!is_routed_apart_) route(compute, batch, input);
  std::fill_n(is_elsewhere_, expert_count_, false);
  group_by_expert(batch.rows());
  const auto takes_none = [](const Expert& /*expert*/, int /*tokens*/) { return false; };
  run_demands(compute, batch, input, takes_none, shared_.has_value(), output);
}

int Mixture::culprit(const Compute& compute, int row) const {
  for (const Choice& choice : std::span(choices_ + row * top_k_, top_k_)) {
    if (!is_finite_row(compute.kernels, slot_outputs_[choice.slot], expert_size_)) {
      return choice.expert;
    }
  }
  return -1;
}

}  // namespace moe
