#include "layers/mixers/compressor.h"

#include "layers/operations/products.h"

namespace moe {

using kernels::kRowGroup;

Compressor::Compressor(const moe_compressor& description, const Parts& parts)
    : limits_(parts.limits),
      size_(whole_groups(description.size, "the size of a compressed entry")),
      ratio_(checked_count(description.ratio, "a compression ratio")),
      origin_(parts.origin),
      width_(description.overlap != 0 ? 2 * size_ : size_),
      value_(parts.weights.add_linear(description.value, width_, limits_.hidden_size)),
      gate_(parts.weights.add_any_linear(description.gate, width_, limits_.hidden_size)),
      slot_bias_(parts.weights.add_any_vector(description.slot_bias, ratio_ * width_)),
      norm_(parts.weights.add_norm(description.norm, size_)),
      rope_(parts.ropes.add(description.rope, size_)),
      cache_(parts, size_, ratio_),
      carried_offset_(parts.state.take_carried_bytes(size_ / kRowGroup * sizeof(Means))),
      value_log_(parts, width_),
      score_log_(parts, gate_.weight != nullptr ? width_ : 0) {
  require(ratio_ > origin_, "a draft head's groups must have several tokens");
}

void Compressor::take_scratch(Arena& arena) {
  values_ = Rows(arena, limits_.step_tokens, width_);
  scores_ = Rows(arena, limits_.step_tokens, width_);
  entries_ = Rows(arena, limits_.step_tokens, size_);
}

bool Compressor::wants_quantized_input() const {
  return moe::wants_quantized_input({value_, gate_});
}

void Compressor::add(const Compute& compute, kernels::SoftmaxMean& mean, int row, int slot,
                     int column) const {
  float scores[kRowGroup] = {};
  if (gate_.weight != nullptr) std::copy_n(scores_[row] + column, kRowGroup, scores);
  if (slot_bias_ != nullptr) {
    compute.kernels.add_scaled(scores, slot_bias_->values + slot * width_ + column, 1, kRowGroup);
  }
  compute.kernels.add_to_mean(mean, scores, values_[row] + column);
}

void Compressor::pool(const Compute& compute, const Segment& segment, int column) const {
  const size_t offset = carried_offset_ + column / kRowGroup * sizeof(Means);
  int row = segment.first_row;
  for (const Stretch& stretch : segment.sequence->stretches()) {
    Means& means = *reinterpret_cast<Means*>(stretch.to + offset);
    means = *reinterpret_cast<const Means*>(stretch.from + offset);
    for (int position = stretch.first_position; position < stretch.end_position;
         ++position, ++row) {
      if (position < origin_) continue;
      const int slot = (position - origin_) % ratio_;
      if (width_ > size_) add(compute, means.next, row, slot, column);
      add(compute, means.current, row, slot, width_ - size_ + column);
      if (slot < ratio_ - 1) continue;
      for (int i = 0; i < kRowGroup; ++i) {
        entries_[row][column + i] = means.current.total[i] / means.current.sum[i];
      }
      means = {means.next, {}};
    }
  }
}

void Compressor::pool(const Compute& compute, const Batch& batch) const {
  const int runs = size_ / kRowGroup;
  compute.pool.run(static_cast<int>(batch.segments.size()) * runs, [&](int piece, int /*thread*/) {
    pool(compute, batch.segments[piece / runs], piece % runs * kRowGroup);
  });
}

void Compressor::replay(const Compute& compute, const Batch& batch) const {
  for (int row = 0; row < batch.rows(); ++row) {
    value_log_.load(batch.places[row], values_[row]);
    score_log_.load(batch.places[row], scores_[row]);
  }
  pool(compute, batch);
}

void Compressor::enter(Projector& projector, const Activations& input) const {
  projector.project(input, {{value_, values_}, {gate_, scores_}});
}

void Compressor::mix(const Compute& compute, const Batch& batch) const {
  pool(compute, batch);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    const Place& place = batch.places[row];
    value_log_.save(place, values_[row]);
    score_log_.save(place, scores_[row]);
    if (place.position < origin_ || (place.position + 1 - origin_) % ratio_ != 0) return;
    normalise(compute, norm_, entries_[row], size_);
    rope_.rotate_at(place.position + 1 - ratio_, entries_[row]);
    cache_.store(*place.sequence, entries(place) - 1, entries_[row], size_);
  });
}

}  // namespace moe
