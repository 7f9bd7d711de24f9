// A block with the way in which it reads and joins the residual, and the buffers that they work in.
#pragma once

#include <memory>

#include "layers/operations/offload.h"
#include "layers/residual/connection.h"

namespace moe {

struct Workspace {
  Residual residual;
  Activations input;
  Rows output;
};

class Sublayer {
 public:
  Sublayer(const moe_input& input, const moe_block& block, float scale, const Parts& parts);
  // For a block that works on the streams themselves.
  explicit Sublayer(std::unique_ptr<Block> block) : block_(std::move(block)) {}

  Block& block() const { return *block_; }
  const Norm* plain_norm() const { return connection_->plain_norm(); }
  void offload_to(SublayerOffload* offload) { offload_ = offload; }
  // The connection and the block take their scratch from the same bytes.
  void take_scratch(SharedArena& arena) const;
  // Leaves the block's input in the workspace.
  void read(const Compute& compute, int rows, const Workspace& workspace, bool quantize) const;
  // Returns false if it sees that a row of the residual is no longer finite.
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) const;

 private:
  std::unique_ptr<Connection> connection_;
  float scale_ = 1;
  int residual_width_ = 0;
  std::unique_ptr<Block> block_;
  SublayerOffload* offload_ = nullptr;
};

}  // namespace moe
