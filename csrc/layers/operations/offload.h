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
  // Each is for a batch of that many rows. An Expert may arrive at any time, but leaves only
  // between blocks.
  virtual bool takes_expert(int key, int rows) const = 0;
  virtual bool takes_shared(int rows) const = 0;
  // Returns at once. If either of these returns false, the whole mixture is the CPU's to do.
  virtual bool start(const Compute& compute, const Routing& routing, const Rows& input) = 0;
  // Adds the device's part to the output.
  virtual bool finish(const Compute& compute, const Routing& routing, const Rows& output) = 0;

 protected:
  ~MixtureOffload() = default;
};

}  // namespace moe
