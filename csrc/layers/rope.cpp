#include "layers/rope.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace moe {
namespace {

std::span<const float> frequencies_of(const moe_rope& description) {
  require(description.frequencies != nullptr && description.pair_count > 0,
          "a rope needs at least one frequency");
  return {description.frequencies, static_cast<size_t>(description.pair_count)};
}

// The strides are constants so that the compiler can vectorise the loop.
template <int Stride>
void rotate_pairs(float* __restrict firsts, float* __restrict seconds, const float* cosines,
                  int pairs) {
  const float* sines = cosines + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float first = firsts[i * Stride];
    const float second = seconds[i * Stride];
    firsts[i * Stride] = first * cosines[i] - second * sines[i];
    seconds[i * Stride] = second * cosines[i] + first * sines[i];
  }
}

}  // namespace

Rope::Rope(const moe_rope& description, WeightSet& weights)
    : adjacent_(description.adjacent != 0), divisor_source_(description.divisors) {
  const std::span<const float> frequencies = frequencies_of(description);
  frequencies_.assign(frequencies.begin(), frequencies.end());
  if (is_present(divisor_source_)) {
    divisors_ = weights.add_vector(divisor_source_, description.pair_count);
  }
}

bool Rope::matches(const moe_rope& description) const {
  const std::span<const float> frequencies = frequencies_of(description);
  const moe_tensor& divisors = description.divisors;
  return adjacent_ == (description.adjacent != 0) &&
         std::equal(frequencies.begin(), frequencies.end(), frequencies_.begin(),
                    frequencies_.end()) &&
         is_present(divisors) == is_present(divisor_source_) &&
         divisors.file == divisor_source_.file && divisors.offset == divisor_source_.offset;
}

void Rope::take_scratch(Arena& arena, const Limits& limits) {
  table_ = Rows(arena, limits.step_tokens, width());
}

void Rope::prepare(const Compute& compute, const Batch& batch) const {
  const int pairs = width() / 2;
  compute.pool.for_rows(batch.rows(), [&](int row) {
    for (int i = 0; i < pairs; ++i) {
      const float frequency = frequencies_[i] / (divisors_ != nullptr ? divisors_->values[i] : 1);
      // The angle is rounded to float32, as it was when the models were trained.
      const double angle = static_cast<float>(batch.places[row].position) * frequency;
      table_[row][i] = static_cast<float>(std::cos(angle));
      table_[row][pairs + i] = static_cast<float>(std::sin(angle));
    }
  });
}

void Rope::rotate(int row, float* head) const {
  const int pairs = width() / 2;
  if (adjacent_) {
    rotate_pairs<2>(head, head + 1, table_[row], pairs);
  } else {
    rotate_pairs<1>(head, head + pairs, table_[row], pairs);
  }
}

}  // namespace moe
