// A block with the way in which it reads and joins the residual, and the buffers that they work in.
#pragma once

#include <memory>

#include "layers/operations/products.h"
#include "layers/residual/connection.h"

namespace moe {

class Mixture;

struct Workspace {
  Residual residual;
  Activations input;
  Rows output;
  Rows sum;  // of parallel sublayers' outputs
};

class Sublayer {
 public:
  Sublayer(const moe_sublayer& description, const Parts& parts);
  // For a block that works on the streams themselves.
  explicit Sublayer(std::unique_ptr<Block> block) : block_(std::move(block)) {}

  Block& block() const { return *block_; }
  // The block, if it is one.
  Mixture* mixture() const { return mixture_; }
  // Each is null if there is none.
  const Connection* connection() const { return connection_.get(); }
  const Connection* router_connection() const { return router_connection_.get(); }
  float scale() const { return scale_; }
  const Norm& output_norm() const { return output_norm_; }

  // The connection and the block take their scratch from the same bytes.
  void take_scratch(SharedArena& arena) const;
  // These leave the block's input in the workspace, or that of its router.
  void read(const Compute& compute, int rows, const Workspace& workspace, bool quantize) const;
  void read_for_router(const Compute& compute, int rows, const Workspace& workspace) const;
  // Returns false if it sees that a row of the residual is no longer finite.
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) const;
  // The last part of `run`, for a caller that has run the block on an input of its own.
  bool write(const Compute& compute, int rows, const Workspace& workspace) const;
  // Adds to the workspace's sum what `run` would add to a residual of one stream.
  void add_to_sum(const Compute& compute, const Batch& batch, const Workspace& workspace) const;

 private:
  void evaluate(const Compute& compute, const Batch& batch, const Workspace& workspace) const;
  const float* finish(const Compute& compute, const Workspace& workspace, int row) const;

  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Connection> router_connection_;  // if the router has an input of its own
  float scale_ = 1;
  int hidden_size_ = 0;
  int residual_width_ = 0;
  std::unique_ptr<Block> block_;
  Mixture* mixture_ = nullptr;
  Norm output_norm_;
};

}  // namespace moe
