// A causal convolution of each channel over tokens, followed by SiLU. It carries its last inputs.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

class Convolution {
 public:
  Convolution(const moe_convolution& description, const Parts& parts, int channels);

  int channels() const { return channels_; }
  int taps() const { return taps_; }
  int dilation() const { return dilation_; }
  int history() const { return history_; }
  const Vector* weight() const { return weight_; }
  const Vector* bias() const { return bias_; }
  size_t carried_offset() const { return carried_offset_; }

  // `inputs` has the rows of the whole batch.
  void apply(const Compute& compute, const Batch& batch, const Rows& inputs, int row,
             float* output) const;
  void remember(const Compute& compute, const Batch& batch, const Rows& inputs) const;

 private:
  // `first_row` is the row of `inputs` that holds the sequence's first staged position.
  const float* input_at(const Sequence& sequence, int position, const Rows& inputs,
                        int first_row) const;

  int channels_;
  int taps_;
  int dilation_;
  int history_;
  const Vector* weight_;  // [tap][channel]
  const Vector* bias_;
  size_t carried_offset_;
};

}  // namespace moe
