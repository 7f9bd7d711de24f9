// What the network asks of a device. The host keeps every dense weight and all sequence state, so
// whatever a device declines or fails at, the CPU does instead.
#pragma once

#include "experts/expert_store.h"
#include "layers/operations/products.h"
#include "layers/operations/router.h"

namespace moe {

struct Workspace;

class SublayerOffload {
 public:
  // Leaves the block's output in the workspace, or returns false.
  virtual bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) = 0;

 protected:
  ~SublayerOffload() = default;
};

class LinearOffload {
 public:
  virtual bool run(const Compute& compute, const Rows& input, int rows, const Rows& output) = 0;

 protected:
  ~LinearOffload() = default;
};

// The part of a mixture that is given to a device.
struct Routing {
  int rows;
  const Choice* choices;         // top_k for each row
  const Selection* selections;   // for each Expert
  std::span<const Demand> held;  // the Experts that the device is to run
};

class MixtureOffload {
 public:
  // Whether the device would run that part for a batch of `rows` rows. An Expert may be uploaded at
  // any time, but is evicted only between blocks.
  virtual bool takes_expert(int key, int rows) const = 0;
  virtual bool takes_shared(int rows) const = 0;
  // Submits the device's part without waiting. If `start` or `finish` returns false, the CPU runs
  // the whole mixture.
  virtual bool start(const Compute& compute, const Routing& routing, const Rows& input) = 0;
  // Adds the device's part to the output.
  virtual bool finish(const Compute& compute, const Routing& routing, const Rows& output) = 0;

 protected:
  ~MixtureOffload() = default;
};

}  // namespace moe
