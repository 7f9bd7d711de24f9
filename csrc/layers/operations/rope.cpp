#include "layers/operations/rope.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace moe {
namespace {

std::span<const float> frequencies_of(const moe_rope& description) {
  return {description.frequencies, static_cast<size_t>(description.frequencies_count)};
}

bool is_adjacent(const moe_rope& description) {
  const std::string pairing = text_of(description.pairing);
  require(pairing == "half" || pairing == "adjacent", "a rope's pairing is half or adjacent");
  return pairing == "adjacent";
}

// The strides are constants so that the compiler can vectorise the loop.
template <int Stride>
void rotate_pairs(float* __restrict firsts, float* __restrict seconds, const float* cosines,
                  float direction, int pairs) {
  const float* sines = cosines + pairs;
  for (int i = 0; i < pairs; ++i) {
    const float first = firsts[i * Stride];
    const float second = seconds[i * Stride];
    const float sine = direction * sines[i];
    firsts[i * Stride] = first * cosines[i] - second * sine;
    seconds[i * Stride] = second * cosines[i] + first * sine;
  }
}

}  // namespace

Rope::Rope(const moe_rope& description, WeightSet& weights)
    : frequencies_(frequencies_of(description).begin(), frequencies_of(description).end()),
      adjacent_(is_adjacent(description)),
      magnitude_(description.magnitude),
      start_(description.start),
      divisor_source_(description.divisors),
      divisors_(weights.add_any_vector(divisor_source_, description.frequencies_count)) {}

bool Rope::matches(const moe_rope& description) const {
  const std::span<const float> frequencies = frequencies_of(description);
  const moe_tensor& divisors = description.divisors;
  return adjacent_ == is_adjacent(description) && magnitude_ == description.magnitude &&
         start_ == description.start &&
         std::equal(frequencies.begin(), frequencies.end(), frequencies_.begin(),
                    frequencies_.end()) &&
         is_present(divisors) == is_present(divisor_source_) &&
         divisors.file == divisor_source_.file && divisors.offset == divisor_source_.offset;
}

void Rope::take_scratch(Arena& arena, const Limits& limits) {
  table_ = Rows(arena, limits.step_tokens, width());
}

void Rope::fill(int position, float* angles) const {
  const int pairs = width() / 2;
  for (int i = 0; i < pairs; ++i) {
    const float frequency = frequencies_[i] / (divisors_ != nullptr ? divisors_->values[i] : 1);
    // The angle is rounded to float32, as it was when the models were trained.
    const double angle = static_cast<float>(position) * frequency;
    angles[i] = static_cast<float>(std::cos(angle)) * magnitude_;
    angles[pairs + i] = static_cast<float>(std::sin(angle)) * magnitude_;
  }
}

void Rope::prepare(const Compute& compute, const Batch& batch) const {
  compute.pool.for_rows(batch.rows(),
                        [&](int row) { fill(batch.places[row].position, table_[row]); });
}

void Rope::rotate_at(int position, float* head) const {
  float angles[kernels::kLargestHead] = {};
  fill(position, angles);
  turn(angles, 1, head);
}

void Rope::turn(const float* angles, float direction, float* head) const {
  const int pairs = width() / 2;
  head += start_;
  if (adjacent_) {
    rotate_pairs<2>(head, head + 1, angles, direction, pairs);
  } else {
    rotate_pairs<1>(head, head + pairs, angles, direction, pairs);
  }
}

const Rope& Ropes::add(const moe_rope& description, int head_size) {
  require(description.frequencies != nullptr && description.frequencies_count >= 0,
          "a rope needs a list of frequencies");
  require(head_size <= kernels::kLargestHead && description.start >= 0 &&
              description.start + 2 * int64_t{description.frequencies_count} <= head_size,
          "a head must hold at most 1024 values, and no fewer than its rope turns");
  const auto known = std::find_if(ropes_.begin(), ropes_.end(),
                                  [&](const Rope& rope) { return rope.matches(description); });
  return known != ropes_.end() ? *known : ropes_.emplace_back(description, weights_);
}

}  // namespace moe
