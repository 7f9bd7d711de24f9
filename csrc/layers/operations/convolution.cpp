#include "layers/operations/convolution.h"

namespace moe {

Convolution::Convolution(const moe_convolution& description, const Parts& parts, int channels)
    : channels_(whole_groups(channels, "a convolution's channels", 1 << 20)),
      taps_(checked_count(description.taps, "a convolution's taps")),
      dilation_(checked_count(description.dilation, "a convolution's dilation")),
      history_((taps_ - 1) * dilation_),
      weight_(parts.weights.add_vector(description.weight, channels * taps_,
                                       [channels, taps = taps_](std::span<float> values) {
                                         const std::vector<float> stored(values.begin(),
                                                                         values.end());
                                         for (int i = 0; i < channels * taps; ++i) {
                                           values[i % taps * channels + i / taps] = stored[i];
                                         }
                                       })),
      bias_(parts.weights.add_any_vector(description.bias, channels)),
      carried_offset_(parts.state.take_carried_bytes(sizeof(float) * history_ * channels)) {
  require(taps_ >= 2, "a convolution needs at least two taps");
}

const float* Convolution::input_at(const Sequence& sequence, int position, const Rows& inputs,
                                   int first_row) const {
  const int staged = position - sequence.length();
  if (staged >= 0) return inputs[first_row + staged];
  const uint8_t* history = sequence.stretches().front().from + carried_offset_;
  return reinterpret_cast<const float*>(history) +
         static_cast<size_t>(history_ + staged) * channels_;
}

void Convolution::apply(const Compute& compute, const Batch& batch, const Rows& inputs, int row,
                        float* output) const {
  const auto [sequence, position] = batch.places[row];
  const int first_row = row - (position - sequence->length());
  if (bias_ != nullptr) {
    std::copy_n(bias_->values, channels_, output);
  } else {
    std::fill_n(output, channels_, 0.0F);
  }
  for (int tap = 0; tap < taps_; ++tap) {
    const float* input =
        input_at(*sequence, position - history_ + tap * dilation_, inputs, first_row);
    compute.kernels.add_products(output, input, weight_->values + tap * channels_, channels_);
  }
  compute.kernels.sigmoid_gate(output, output, channels_, output);
}

void Convolution::remember(const Compute& compute, const Batch& batch, const Rows& inputs) const {
  const int pieces = static_cast<int>(batch.segments.size()) * history_;
  compute.pool.run(pieces, [&](int piece, int /*thread*/) {
    const Segment& segment = batch.segments[piece / history_];
    const int slot = piece % history_;
    for (const Stretch& stretch : segment.sequence->stretches()) {
      const int position = stretch.end_position - history_ + slot;
      auto* history = reinterpret_cast<float*>(stretch.to + carried_offset_);
      std::copy_n(input_at(*segment.sequence, position, inputs, segment.first_row), channels_,
                  history + static_cast<size_t>(slot) * channels_);
    }
  });
}

}  // namespace moe
