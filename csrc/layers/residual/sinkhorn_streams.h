// Streams that each token mixes by a matrix whose rows and columns are made to sum to one.
#pragma once

#include "layers/residual/connection.h"

namespace moe {

class SinkhornStreams final : public Connection {
 public:
  SinkhornStreams(const moe_sinkhorn_streams& description, const Parts& parts, bool for_head);

  Spec spec() const override {
    return {Spec::Kind::kSinkhorn, norm_, mixer_, {}, {}, bias_, scales_, iterations_, epsilon_};
  }
  void take_scratch(Arena& arena) override;
  void read(const Compute& compute, int rows, const Residual& residual, const Activations& input,
            bool quantize) const override;
  void write(const Compute& compute, const Residual& residual, int row, const float* output,
             float scale) const override;
  void mix(const Compute& compute, const Residual& residual, int row, float* values) const override;

 private:
  // Shares are those for reading, those for writing, and then the matrix.
  void settle(float* shares) const;
  void balance(float* matrix, int step, int stride) const;

  const Limits& limits_;
  int streams_;
  int share_count_;
  int iterations_;
  float epsilon_;
  Linear mixer_;
  const Vector* bias_;
  const Vector* scales_;
  Norm norm_;

  Activations flat_;
};

}  // namespace moe
