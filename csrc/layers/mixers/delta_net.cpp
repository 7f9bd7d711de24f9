#include "layers/mixers/delta_net.h"

#include "layers/operations/products.h"

namespace moe {

using kernels::kRowGroup;

DeltaNet::DeltaNet(const moe_delta_net& description, const Parts& parts)
    : limits_(parts.limits),
      key_heads_(checked_count(description.key_heads, "a delta net's key heads")),
      value_heads_(checked_count(description.value_heads, "a delta net's value heads")),
      key_size_(whole_groups(description.key_size, "the size of a delta net's key")),
      value_size_(whole_groups(description.value_size, "the size of a delta net's value")),
      keys_width_(key_heads_ * key_size_),
      values_width_(value_heads_ * value_size_),
      silu_gate_(text_of(description.gate_activation) == "silu"),
      heads_cycle_(description.heads_cycle != 0),
      convolution_(description.convolution, parts, 2 * keys_width_ + values_width_),
      state_(parts, key_size_, values_width_),
      projected_log_(parts, 2 * keys_width_ + values_width_),
      decay_log_(parts, value_heads_),
      strength_log_(parts, value_heads_),
      decay_(parts.weights, description.decay, description.decay_is_logarithm != 0, value_heads_) {
  require(value_heads_ % key_heads_ == 0, "a delta net's key heads must have equal shares");
  require(silu_gate_ || text_of(description.gate_activation) == "sigmoid",
          "a delta net's gate is silu or sigmoid");
  WeightSet& weights = parts.weights;
  const int hidden = limits_.hidden_size;
  const bool has_gate = is_present(description.gate.weight);
  const bool has_strength = is_present(description.strength.weight);
  query_key_value_ = weights.add_linear(
      description.query_key_value, 2 * keys_width_ + (has_gate ? 1 : 2) * values_width_, hidden);
  if (has_gate) gate_ = weights.add_linear(description.gate, values_width_, hidden);
  step_ = weights.add_linear(description.step, (has_strength ? 1 : 2) * value_heads_, hidden);
  if (has_strength) strength_ = weights.add_linear(description.strength, value_heads_, hidden);
  output_ = weights.add_linear(description.output, hidden, values_width_);
  norm_ = weights.add_norm(description.norm, value_size_);
  step_bias_ = weights.add_vector(description.step_bias, value_heads_);
  list_moves();
}

void DeltaNet::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  projected_ = Rows(arena, tokens, 2 * keys_width_ + values_width_);
  convolved_ = Rows(arena, tokens, 2 * keys_width_ + values_width_);
  gates_ = Rows(arena, tokens, values_width_);
  decays_ = Rows(arena, tokens, value_heads_);
  strengths_ = Rows(arena, tokens, value_heads_);
  if (gate_.weight == nullptr) grouped_inputs_ = Rows(arena, tokens, query_key_value_.weight->rows);
  if (strength_.weight == nullptr) grouped_steps_ = Rows(arena, tokens, step_.weight->rows);
  mixed_ = Activations(arena, tokens, values_width_);
}

bool DeltaNet::wants_quantized_input() const {
  return moe::wants_quantized_input({query_key_value_, gate_, step_, strength_});
}

// Takes apart the projections whose rows come key head by key head.
void DeltaNet::list_moves() {
  struct Part {
    const Rows* rows;
    int column;
    int width;
  };
  const auto deal = [&](const Rows& grouped, const Linear& linear,
                        std::initializer_list<Part> parts) {
    Move::Side from{&grouped, 0, linear.weight->rows / key_heads_};
    for (const Part& part : parts) {
      moves_.push_back({from, {part.rows, part.column, part.width}, key_heads_, part.width});
      from.column += part.width;
    }
  };
  const int share = value_heads_ / key_heads_;
  if (gate_.weight == nullptr) {
    deal(grouped_inputs_, query_key_value_,
         {{&projected_, 0, key_size_},
          {&projected_, keys_width_, key_size_},
          {&projected_, 2 * keys_width_, share * value_size_},
          {&gates_, 0, share * value_size_}});
  }
  if (strength_.weight == nullptr) {
    deal(grouped_steps_, step_, {{&strengths_, 0, share}, {&decays_, 0, share}});
  }
}

std::optional<RecurrenceSpec> DeltaNet::as_recurrence() const {
  using Gate = RecurrenceSpec::Gate;
  return RecurrenceSpec{
      .convolution = convolution_,
      .state_offset = state_.carried_offset(),
      .key_size = key_size_,
      .key_heads = key_heads_,
      .heads = value_heads_,
      .head_size = value_size_,
      .heads_cycle = heads_cycle_,
      .query_column = 0,
      .key_column = keys_width_,
      .value_column = 2 * keys_width_,
      .rates = decay_.rates(),
      .step_bias = step_bias_,
      .gate = silu_gate_ ? Gate::kNormThenSilu : Gate::kNormThenSigmoid,
      .norm = norm_,
      .norm_width = value_size_,
      .norm_step = 0,
      .moves = moves_,
      .inputs = {{projected_, projected_log_}, {decays_, decay_log_}, {strengths_, strength_log_}},
      .gates = gates_,
      .mixed = mixed_.floats,
  };
}

void DeltaNet::prepare(const Compute& compute, const Batch& batch, int row) const {
  constexpr float kLeastSquare = 1e-6F;
  projected_log_.save(batch.places[row], projected_[row]);
  decay_log_.save(batch.places[row], decays_[row]);
  strength_log_.save(batch.places[row], strengths_[row]);
  convolution_.apply(compute, batch, projected_, row, convolved_[row]);
  const float query_scale = 1 / std::sqrt(static_cast<float>(key_size_));
  for (int first = 0; first < 2 * keys_width_; first += key_size_) {
    float* head = convolved_[row] + first;
    const float length = std::sqrt(compute.kernels.dot(head, head, key_size_) + kLeastSquare);
    multiply(head, key_size_, (first < keys_width_ ? query_scale : 1) / length);
  }
  for (int head = 0; head < value_heads_; ++head) {
    decays_[row][head] =
        decay_.after(head, softplus(decays_[row][head] + step_bias_->values[head]));
    strengths_[row][head] = sigmoid(strengths_[row][head]);
  }
}

void DeltaNet::finish(const Compute& compute, int row) const {
  float* values = mixed_.floats[row];
  for (int first = 0; first < values_width_; first += value_size_) {
    normalise(compute, norm_, values + first, value_size_);
  }
  if (silu_gate_) {
    compute.kernels.activate({}, gates_[row], values, values_width_, values);
  } else {
    compute.kernels.sigmoid_gate(gates_[row], values, values_width_, values);
  }
  ready_for(compute, output_, mixed_, row);
}

void DeltaNet::carry(const Compute& compute, const Batch& batch) const {
  compute.pool.for_rows(batch.rows(), [&](int row) { prepare(compute, batch, row); });
  convolution_.remember(compute, batch, projected_);
  state_.advance(compute, batch, [&](int column) {
    const int head = column / value_size_;
    const int key_head = heads_cycle_ ? head % key_heads_ : head / (value_heads_ / key_heads_);
    return [&, column, head, key_head](const RecurrentState::Step& step) {
      const float* query = convolved_[step.row] + key_head * key_size_;
      const float* value = convolved_[step.row] + 2 * keys_width_ + column;
      if (step.has_next_row) {
        prefetch_floats(query + convolved_.stride, key_size_);
        prefetch_floats(query + convolved_.stride + keys_width_, key_size_);
        prefetch_floats(value + convolved_.stride, kRowGroup);
      }
      compute.kernels.delta_rule({step.from, step.to, query, query + keys_width_, value,
                                  mixed_.floats[step.row] + column, key_size_,
                                  decays_[step.row][head], strengths_[step.row][head]});
    };
  });
}

void DeltaNet::replay(const Compute& compute, const Batch& batch) {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    projected_log_.load(batch.places[row], projected_[row]);
    decay_log_.load(batch.places[row], decays_[row]);
    strength_log_.load(batch.places[row], strengths_[row]);
  });
  carry(compute, batch);
}

void DeltaNet::enter(Projector& projector, const Activations& input) const {
  projector.project(input,
                    {{query_key_value_, gate_.weight != nullptr ? projected_ : grouped_inputs_},
                     {gate_, gates_},
                     {step_, strength_.weight != nullptr ? decays_ : grouped_steps_},
                     {strength_, strengths_}});
}

void DeltaNet::mix(const Compute& compute, const Batch& batch) const {
  if (!moves_.empty()) {
    compute.pool.for_rows(batch.rows(), [&](int row) {
      for (const Move& move : moves_) move.apply(row);
    });
  }
  carry(compute, batch);
  compute.pool.for_rows(batch.rows(), [&](int row) { finish(compute, row); });
}

void DeltaNet::leave(Projector& projector, const Rows& output) const {
  projector.project(mixed_, {{output_, output}});
}

}  // namespace moe
