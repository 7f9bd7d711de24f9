#include "layers/mixers/delta_net.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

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
      carried_offset_(parts.state.take_carried_bytes(sizeof(float) * key_size_ * values_width_)),
      projected_log_(parts, 2 * keys_width_ + values_width_),
      decay_log_(parts, value_heads_),
      strength_log_(parts, value_heads_) {
  require(value_heads_ % key_heads_ == 0, "a delta net's key heads must have equal shares");
  require(silu_gate_ || text_of(description.gate_activation) == "sigmoid",
          "a delta net's gate is silu or sigmoid");
  WeightSet& weights = parts.weights;
  const int hidden = limits_.hidden_size;
  query_key_value_ =
      weights.add_linear(description.query_key_value, 2 * keys_width_ + values_width_, hidden);
  gate_ = weights.add_linear(description.gate, values_width_, hidden);
  step_ = weights.add_linear(description.step, value_heads_, hidden);
  strength_ = weights.add_linear(description.strength, value_heads_, hidden);
  output_ = weights.add_linear(description.output, hidden, values_width_);
  norm_ = weights.add_norm(description.norm, value_size_);
  step_bias_ = weights.add_vector(description.step_bias, value_heads_);
  const WeightSet::Finish to_rates = [](std::span<float> values) {
    for (float& value : values) value = -std::exp(value);
  };
  rates_ = weights.add_vector(description.decay, value_heads_,
                              description.decay_is_logarithm != 0 ? to_rates : nullptr);
}

void DeltaNet::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  projected_ = Rows(arena, tokens, 2 * keys_width_ + values_width_);
  convolved_ = Rows(arena, tokens, 2 * keys_width_ + values_width_);
  gates_ = Rows(arena, tokens, values_width_);
  decays_ = Rows(arena, tokens, value_heads_);
  strengths_ = Rows(arena, tokens, value_heads_);
  mixed_ = Activations(arena, tokens, values_width_);
}

bool DeltaNet::wants_quantized_input() const {
  return moe::wants_quantized_input({query_key_value_, gate_, step_, strength_});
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
    const float step = softplus(decays_[row][head] + step_bias_->values[head]);
    const float exponent = rates_->values[head] * step;
    decays_[row][head] = exponent < -80 ? 0 : std::exp(exponent);  // subnormals are slow
    strengths_[row][head] = sigmoid(strengths_[row][head]);
  }
}

void DeltaNet::recur(const Compute& compute, const Segment& segment, int strip) const {
  const int column = strip * kRowGroup;
  const int head = column / value_size_;
  const int key_head = heads_cycle_ ? head % key_heads_ : head / (value_heads_ / key_heads_);
  const size_t offset = carried_offset_ + sizeof(float) * key_size_ * column;
  int row = segment.first_row;
  for (const Stretch& stretch : segment.sequence->stretches()) {
    const auto* from = reinterpret_cast<const float*>(stretch.from + offset);
    auto* to = reinterpret_cast<float*>(stretch.to + offset);
    for (int count = stretch.end_position - stretch.first_position; count > 0; --count, ++row) {
      const float* query = convolved_[row] + key_head * key_size_;
      const float* value = convolved_[row] + 2 * keys_width_ + column;
      // Rows are too far apart for the CPU to foresee.
      for (int i = 0; count > 1 && i < key_size_; i += 16) {
        __builtin_prefetch(query + convolved_.stride + i);
        __builtin_prefetch(query + convolved_.stride + keys_width_ + i);
        if (i < kRowGroup) __builtin_prefetch(value + convolved_.stride + i);
      }
      compute.kernels.delta_rule({from, to, query, query + keys_width_, value,
                                  mixed_.floats[row] + column, key_size_, decays_[row][head],
                                  strengths_[row][head]});
      from = to;
    }
  }
}

void DeltaNet::finish(const Compute& compute, int row) const {
  float* values = mixed_.floats[row];
  for (int first = 0; first < values_width_; first += value_size_) {
    normalise(compute, norm_, values + first, value_size_);
  }
  if (silu_gate_) {
    compute.kernels.silu_gate({}, gates_[row], values, values_width_, values);
  } else {
    compute.kernels.sigmoid_gate(gates_[row], values, values_width_, values);
  }
  ready_for(compute, output_, mixed_, row);
}

void DeltaNet::carry(const Compute& compute, const Batch& batch) const {
  compute.pool.for_rows(batch.rows(), [&](int row) { prepare(compute, batch, row); });
  convolution_.remember(compute, batch, projected_);
  const int strips = values_width_ / kRowGroup;
  const auto segments = static_cast<int>(batch.segments.size());
  compute.pool.run(strips * segments, [&](int piece, int /*thread*/) {
    recur(compute, batch.segments[piece % segments], piece / segments);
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
  projector.project(
      input,
      {{query_key_value_, projected_}, {gate_, gates_}, {step_, decays_}, {strength_, strengths_}});
}

void DeltaNet::mix(const Compute& compute, const Batch& batch) const {
  carry(compute, batch);
  compute.pool.for_rows(batch.rows(), [&](int row) { finish(compute, row); });
}

void DeltaNet::leave(Projector& projector, const Rows& output) const {
  projector.project(mixed_, {{output_, output}});
}

}  // namespace moe
