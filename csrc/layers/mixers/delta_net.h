// The gated delta net: each head carries a matrix from keys to values, which each token updates.
#pragma once

#include "layers/mixers/mixer.h"
#include "layers/mixers/recurrent_state.h"
#include "layers/operations/convolution.h"
#include "layers/operations/row_log.h"

namespace moe {

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const moe_delta_net& description, const Parts& parts);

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
  void list_moves();
  void finish(const Compute& compute, int row) const;

  const Limits& limits_;
  int key_heads_;
  int value_heads_;
  int key_size_;
  int value_size_;
  int keys_width_;
  int values_width_;
  bool silu_gate_;
  bool heads_cycle_;
  Convolution convolution_;
  RecurrentState state_;
  RowLog projected_log_, decay_log_, strength_log_;
  Decay decay_;
  Linear query_key_value_, step_, output_;
  Linear gate_, strength_;  // if empty, they are among the rows of the first two
  const Vector* step_bias_;
  Norm norm_;
  std::vector<Move> moves_;

  Rows projected_, convolved_, gates_;
  Rows decays_, strengths_;  // their projections, until `prepare`
  Rows grouped_inputs_, grouped_steps_;
  Activations mixed_;
};

}  // namespace moe
