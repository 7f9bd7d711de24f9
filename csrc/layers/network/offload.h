// What the network asks of a device. The host keeps every dense weight, and a device changes the
// pass's residual only when it succeeds. So whatever it declines or fails at, the CPU does instead.
#pragma once

#include "layers/residual/sublayer.h"

namespace moe {

// `sizes` is a set of MOE_FEW_ROWS and MOE_MANY_ROWS.
inline bool covers(int sizes, int rows) {
  return (sizes & (rows <= MOE_MOST_FEW_ROWS ? MOE_FEW_ROWS : MOE_MANY_ROWS)) != 0;
}

// Consecutive stages, for one batch.
struct Offer {
  const Compute& compute;
  const Batch& batch;
  const Workspace& workspace;
  size_t first_stage;
  size_t end_stage;
  bool wants_logits = false;  // of every row, for `Offload::copy_logits`
  // Unless it is null, a mixture that needs the CPU calls this first, with the residual before it.
  const FunctionRef<void(size_t stage, const Workspace&)>* look_ahead = nullptr;
};

class Offload {
 public:
  // After either of these has returned false, the host has all state that the device has not lost.
  virtual bool run(const Offer& offer) = 0;
  virtual bool replay(const Offer& offer) = 0;

  // Of the last `run`, which wanted them.
  virtual void copy_logits(const Compute& compute, int rows, const Rows& logits) const = 0;
  virtual bool run_head(const Compute& compute, const Rows& input, int rows,
                        const Rows& logits) = 0;

 protected:
  ~Offload() = default;
};

}  // namespace moe
