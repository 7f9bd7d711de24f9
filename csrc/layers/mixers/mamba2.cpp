#include "layers/mixers/mamba2.h"

#include "layers/operations/products.h"

namespace moe {

using kernels::kRowGroup;

Mamba2::Mamba2(const moe_mamba2& description, const Parts& parts)
    : limits_(parts.limits),
      heads_(checked_count(description.heads, "Mamba's heads")),
      head_size_(checked_count(description.head_size, "the size of Mamba's head")),
      groups_(checked_count(description.groups, "Mamba's groups")),
      state_size_(checked_count(description.state_size, "the size of Mamba's state")),
      width_(heads_ * head_size_),
      group_width_(whole_groups(width_ / groups_, "the size of a group of Mamba's heads", 1 << 20)),
      channels_(width_ + 2 * groups_ * state_size_),
      least_step_(description.least_step),
      most_step_(description.most_step),
      convolution_(description.convolution, parts, channels_),
      state_(parts, state_size_, width_),
      projected_log_(parts, channels_),
      step_log_(parts, heads_),
      decay_(parts.weights, description.decay, description.decay_is_logarithm != 0, heads_) {
  require(heads_ % groups_ == 0, "Mamba's groups must have equal shares of its heads");
  require(state_size_ % 2 == 0, "the size of Mamba's state must be even");
  require(least_step_ <= most_step_, "Mamba's limits on a step are the wrong way round");
  WeightSet& weights = parts.weights;
  const int hidden = limits_.hidden_size;
  input_ = weights.add_linear(description.input, channels_, hidden);
  step_ = weights.add_linear(description.step, heads_, hidden);
  gate_ = weights.add_linear(description.gate, width_, hidden);
  output_ = weights.add_linear(description.output, hidden, width_);
  step_bias_ = weights.add_vector(description.step_bias, heads_);
  skip_ = weights.add_vector(description.skip, heads_);
  norm_ = weights.add_norm(description.norm, width_);
}

std::optional<RecurrenceSpec> Mamba2::as_recurrence() const {
  return RecurrenceSpec{
      .convolution = convolution_,
      .state_offset = state_.carried_offset(),
      .key_size = state_size_,
      .key_heads = groups_,
      .heads = heads_,
      .head_size = head_size_,
      .query_column = width_ + groups_ * state_size_,
      .key_column = width_,
      .value_column = 0,
      .rates = decay_.rates(),
      .step_bias = step_bias_,
      .skip = skip_,
      .least_step = least_step_,
      .most_step = most_step_,
      .gate = RecurrenceSpec::Gate::kSiluThenNorm,
      .norm = norm_,
      .norm_width = group_width_,
      .norm_step = group_width_,
      .inputs = {{projected_, projected_log_}, {steps_, step_log_}},
      .gates = gates_,
      .mixed = mixed_.floats,
  };
}

void Mamba2::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  projected_ = Rows(arena, tokens, channels_);
  convolved_ = Rows(arena, tokens, channels_);
  gates_ = Rows(arena, tokens, width_);
  steps_ = Rows(arena, tokens, heads_);
  decays_ = Rows(arena, tokens, width_);
  mixed_ = Activations(arena, tokens, width_);
}

bool Mamba2::wants_quantized_input() const {
  return moe::wants_quantized_input({input_, step_, gate_});
}

void Mamba2::prepare(const Compute& compute, const Batch& batch, int row) const {
  projected_log_.save(batch.places[row], projected_[row]);
  step_log_.save(batch.places[row], steps_[row]);
  convolution_.apply(compute, batch, projected_, row, convolved_[row]);
  for (int head = 0, first = 0; head < heads_; ++head, first += head_size_) {
    const float step =
        std::clamp(softplus(steps_[row][head] + step_bias_->values[head]), least_step_, most_step_);
    std::fill_n(decays_[row] + first, head_size_, decay_.after(head, step));
    std::transform(convolved_[row] + first, convolved_[row] + first + head_size_,
                   mixed_.floats[row] + first, [step](float value) { return value * step; });
  }
}

void Mamba2::carry(const Compute& compute, const Batch& batch) const {
  compute.pool.for_rows(batch.rows(), [&](int row) { prepare(compute, batch, row); });
  convolution_.remember(compute, batch, projected_);
  state_.advance(compute, batch, [&](int column) {
    const int first_key = width_ + column / group_width_ * state_size_;
    return [&, column, first_key](const RecurrentState::Step& step) {
      const float* key = convolved_[step.row] + first_key;
      const float* query = key + groups_ * state_size_;
      const float* decays = decays_[step.row] + column;
      float* values = mixed_.floats[step.row] + column;
      if (step.has_next_row) {
        prefetch_floats(key + convolved_.stride, state_size_);
        prefetch_floats(query + convolved_.stride, state_size_);
        prefetch_floats(decays + decays_.stride, kRowGroup);
        prefetch_floats(values + mixed_.floats.stride, kRowGroup);
      }
      compute.kernels.scan({step.from, step.to, query, key, values, decays, values, state_size_});
    };
  });
}

void Mamba2::finish(const Compute& compute, int row) const {
  float* values = mixed_.floats[row];
  const float* inputs = convolved_[row];
  for (int head = 0, first = 0; head < heads_; ++head, first += head_size_) {
    const float skip = skip_->values[head];
    for (int i = first; i < first + head_size_; ++i) values[i] += skip * inputs[i];
  }
  compute.kernels.activate({}, gates_[row], values, width_, values);
  for (int first = 0; first < width_; first += group_width_) {
    normalise(compute, norm_, values + first, group_width_, first);
  }
  ready_for(compute, output_, mixed_, row);
}

void Mamba2::replay(const Compute& compute, const Batch& batch) {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    projected_log_.load(batch.places[row], projected_[row]);
    step_log_.load(batch.places[row], steps_[row]);
  });
  carry(compute, batch);
}

void Mamba2::enter(Projector& projector, const Activations& input) const {
  projector.project(input, {{input_, projected_}, {gate_, gates_}, {step_, steps_}});
}

void Mamba2::mix(const Compute& compute, const Batch& batch) const {
  carry(compute, batch);
  compute.pool.for_rows(batch.rows(), [&](int row) { finish(compute, row); });
}

void Mamba2::leave(Projector& projector, const Rows& output) const {
  projector.project(mixed_, {{output_, output}});
}

}  // namespace moe
