// The gated delta net: each head carries a matrix from keys to values, which each token updates.
//
// The columns of that matrix are independent, so it is kept and shared among threads in strips of
// kRowGroup columns, each of which stays in L1 through a whole prompt.
#pragma once

#include "layers/mixers/mixer.h"
#include "layers/operations/convolution.h"
#include "layers/operations/row_log.h"

namespace moe {

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const moe_delta_net& description, const Parts& parts);

  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  void enter(Projector& projector, const Activations& input) const override;
  void mix(const Compute& compute, const Batch& batch) const override;
  void leave(Projector& projector, const Rows& output) const override;
  void replay(const Compute& compute, const Batch& batch) override;

 private:
  void carry(const Compute& compute, const Batch& batch) const;
  void prepare(const Compute& compute, const Batch& batch, int row) const;
  void recur(const Compute& compute, const Segment& segment, int strip) const;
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
  size_t carried_offset_;
  RowLog projected_log_, decay_log_, strength_log_;
  Linear query_key_value_, step_, strength_, gate_, output_;
  const Vector* step_bias_;
  const Vector* rates_;  // negative
  Norm norm_;

  Rows projected_, convolved_, gates_;
  Rows decays_, strengths_;  // their projections, until `prepare`
  Activations mixed_;
};

}  // namespace moe
