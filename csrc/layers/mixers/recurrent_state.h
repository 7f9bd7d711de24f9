// The state of a linear recurrence: a matrix from keys to channels, which each token updates.
//
// Its columns are independent, so it is kept and shared among threads in strips of kRowGroup
// columns, each of which stays in L1 through a whole prompt.
#pragma once

#include "layers/operations/parts.h"
#include "layers/operations/scalars.h"

namespace moe {

class RecurrentState {
 public:
  // One token's work on one strip.
  struct Step {
    const float* from;
    float* to;  // the same as `from`, unless that is a snapshot
    int row;
    bool has_next_row;
  };

  RecurrentState(const Parts& parts, int key_size, int channels)
      : key_size_(key_size),
        channels_(channels),
        offset_(parts.state.take_carried_bytes(sizeof(float) * key_size * channels)) {}

  size_t carried_offset() const { return offset_; }

  // For each strip and segment, `for_strip(column)` gives a function that is called with the steps
  // of the segment's tokens, in order.
  template <class ForStrip>
  void advance(const Compute& compute, const Batch& batch, const ForStrip& for_strip) const {
    const auto segments = static_cast<int>(batch.segments.size());
    compute.pool.run(channels_ / kernels::kRowGroup * segments, [&](int piece, int /*thread*/) {
      const Segment& segment = batch.segments[piece % segments];
      const int column = piece / segments * kernels::kRowGroup;
      const size_t offset = offset_ + sizeof(float) * key_size_ * column;
      const auto take = for_strip(column);
      int row = segment.first_row;
      for (const Stretch& stretch : segment.sequence->stretches()) {
        const auto* from = reinterpret_cast<const float*>(stretch.from + offset);
        auto* to = reinterpret_cast<float*>(stretch.to + offset);
        for (int count = stretch.end_position - stretch.first_position; count > 0; --count) {
          take(Step{from, to, row++, count > 1});
          from = to;
        }
      }
    });
  }

 private:
  int key_size_;
  int channels_;
  size_t offset_;
};

// Rows are too far apart for the CPU to foresee.
inline __attribute__((always_inline)) void prefetch_floats(const float* values, int count) {
  for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i);
}

// How fast each head's state fades: exp(rate * step) of it is left after a token.
class Decay {
 public:
  Decay(WeightSet& weights, const moe_tensor& rates, bool is_logarithm, int heads)
      : rates_(weights.add_vector(rates, heads,
                                  is_logarithm ? from_logarithms : WeightSet::Finish{})) {}

  const Vector* rates() const { return rates_; }

  float after(int head, float step) const {
    const float exponent = rates_->values[head] * step;
    return exponent < -80 ? 0 : std::exp(exponent);  // subnormals are slow
  }

 private:
  static void from_logarithms(std::span<float> values) {
    for (float& value : values) value = -std::exp(value);
  }

  const Vector* rates_;  // negative
};

}  // namespace moe
