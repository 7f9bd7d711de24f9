// One update of the residual: by a sublayer, or by several that all read it as it was before.
// Between two stages, a pass has nothing in scratch memory but its residual.
#pragma once

#include <vector>

#include "layers/residual/sublayer.h"

namespace moe {

class Stage {
 public:
  Stage(const moe_stage& description, const Parts& parts);
  // Multiplies the residual by the one value of `gain`.
  Stage(const moe_tensor& gain, const Parts& parts);

  std::span<const Sublayer> sublayers() const { return sublayers_; }
  // Whether it needs the workspace's sum.
  bool is_parallel() const { return is_parallel_; }
  const Norm& sum_norm() const { return sum_norm_; }
  // Null unless all it does is multiply.
  const Vector* gain() const { return gain_; }
  bool keeps_state() const;
  // The first sublayer that is a mixture, or null.
  const Sublayer* routed() const;
  // Returns false if it sees that a row of the residual is no longer finite.
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) const;

 private:
  std::vector<Sublayer> sublayers_;
  bool is_parallel_ = false;
  Norm sum_norm_;
  const Vector* gain_ = nullptr;
  int hidden_size_;
};

}  // namespace moe
