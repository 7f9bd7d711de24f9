// Streams that a block reads through a gate for each value, and writes through one for each stream.
#pragma once

#include "layers/residual/connection.h"

namespace moe {

class GatedStreams final : public Connection {
 public:
  GatedStreams(const moe_gated_streams& description, const Parts& parts, bool for_head);

  Spec spec() const override { return {Spec::Kind::kGated, norm_, inject_, down_, up_}; }
  void take_scratch(Arena& arena) override;
  void read(const Compute& compute, int rows, const Residual& residual, const Activations& input,
            bool quantize) const override;
  void write(const Compute& compute, const Residual& residual, int row, const float* output,
             float scale) const override;
  void mix(const Compute& compute, const Residual& residual, int row, float* values) const override;

 private:
  const Limits& limits_;
  int width_;  // of all streams
  int rank_;
  float per_stream_;
  Norm norm_;
  Linear down_, up_, inject_;

  Activations normalised_, narrow_;
  Rows gates_;
};

}  // namespace moe
