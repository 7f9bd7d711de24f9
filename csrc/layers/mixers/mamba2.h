// Mamba-2: each channel carries a vector, which decays and gains a multiple of its group's B at
// each token, and is read through the group's C.
#pragma once

#include "layers/mixers/mixer.h"
#include "layers/mixers/recurrent_state.h"
#include "layers/operations/convolution.h"
#include "layers/operations/row_log.h"

namespace moe {

class Mamba2 final : public Mixer {
 public:
  Mamba2(const moe_mamba2& description, const Parts& parts);

  std::optional<RecurrenceSpec> as_recurrence() const override;
  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  void enter(Projector& projector, const Activations& input) const override;
  void mix(const Compute& compute, const Batch& batch) const override;
  void leave(Projector& projector, const Rows& output) const override;
  void replay(const Compute& compute, const Batch& batch) override;

 private:
  void carry(const Compute& compute, const Batch& batch) const;
  void prepare(const Compute& compute, const Batch& batch, int row) const;
  void finish(const Compute& compute, int row) const;

  const Limits& limits_;
  int heads_;
  int head_size_;
  int groups_;
  int state_size_;
  int width_;        // of x
  int group_width_;  // how much of x shares a B and a C
  int channels_;     // x, then each group's B, then each group's C
  float least_step_;
  float most_step_;
  Convolution convolution_;
  RecurrentState state_;
  RowLog projected_log_, step_log_;
  Decay decay_;
  Linear input_, step_, gate_, output_;
  const Vector* step_bias_;
  const Vector* skip_;
  Norm norm_;

  Rows projected_, convolved_, gates_, steps_;
  Rows decays_;        // for each channel, since a strip may hold parts of two heads
  Activations mixed_;  // x times its step, until the scan's output takes its place
};

}  // namespace moe
