#include "layers/residual/sublayer.h"

#include <atomic>

#include "layers/feed_forwards/mixture.h"
#include "layers/mixers/attention.h"
#include "layers/mixers/compressed_attention.h"
#include "layers/mixers/delta_net.h"
#include "layers/mixers/latent_attention.h"
#include "layers/mixers/mamba2.h"
#include "layers/operations/finite.h"

namespace moe {
namespace {

std::unique_ptr<Block> make_block(const moe_block& description, const Parts& parts) {
  if (const auto* block = description.attention) return std::make_unique<Attention>(*block, parts);
  if (const auto* block = description.latent_attention) {
    return std::make_unique<LatentAttention>(*block, parts);
  }
  if (const auto* block = description.compressed_attention) {
    return std::make_unique<CompressedAttention>(*block, parts);
  }
  if (const auto* block = description.delta_net) return std::make_unique<DeltaNet>(*block, parts);
  if (const auto* block = description.mamba2) return std::make_unique<Mamba2>(*block, parts);
  if (const auto* block = description.mixture) return std::make_unique<Mixture>(*block, parts);
  require(description.feed_forward != nullptr, "a layer lacks one of its blocks");
  return std::make_unique<DenseFeedForward>(*description.feed_forward, parts);
}

}  // namespace

Sublayer::Sublayer(const moe_sublayer& description, const Parts& parts)
    : connection_(make_connection(description.input, parts, false)),
      scale_(description.scale),
      hidden_size_(parts.limits.hidden_size),
      residual_width_(parts.limits.streams * hidden_size_),
      block_(make_block(description.block, parts)),
      mixture_(dynamic_cast<Mixture*>(block_.get())),
      output_norm_(parts.weights.add_any_norm(description.output_norm, hidden_size_)) {
  if (mixture_ == nullptr || description.block.mixture->router_input == nullptr) return;
  // Any other connection would overwrite the router's choices with its scratch.
  require(description.input.norm != nullptr,
          "a router has an input of its own only beside a plain norm");
  router_connection_ =
      make_connection({description.block.mixture->router_input, {}, {}}, parts, false);
}

void Sublayer::take_scratch(SharedArena& arena) const {
  if (connection_) arena.lend_to(*connection_);
  arena.lend_to(*block_);
}

void Sublayer::read(const Compute& compute, int rows, const Workspace& workspace,
                    bool quantize) const {
  connection_->read(compute, rows, workspace.residual, workspace.input, quantize);
}

void Sublayer::read_for_router(const Compute& compute, int rows, const Workspace& workspace) const {
  (router_connection_ ? router_connection_ : connection_)
      ->read(compute, rows, workspace.residual, workspace.input,
             mixture_->router_wants_quantized_input());
}

void Sublayer::evaluate(const Compute& compute, const Batch& batch,
                        const Workspace& workspace) const {
  if (router_connection_) {
    read_for_router(compute, batch.rows(), workspace);
    mixture_->route(compute, batch, workspace.input);
  }
  read(compute, batch.rows(), workspace, block_->wants_quantized_input());
  block_->run(compute, batch, workspace.input, workspace.output);
}

const float* Sublayer::finish(const Compute& compute, const Workspace& workspace, int row) const {
  float* output = workspace.output[row];
  if (output_norm_.weight != nullptr) normalise(compute, output_norm_, output, hidden_size_);
  return output;
}

bool Sublayer::run(const Compute& compute, const Batch& batch, const Workspace& workspace) const {
  if (!connection_) {
    block_->run(compute, batch, {}, workspace.residual.streams);
    return true;
  }
  evaluate(compute, batch, workspace);
  return write(compute, batch.rows(), workspace);
}

bool Sublayer::write(const Compute& compute, int rows, const Workspace& workspace) const {
  std::atomic<bool> finite = true;
  compute.pool.for_rows(rows, [&](int row) {
    connection_->write(compute, workspace.residual, row, finish(compute, workspace, row), scale_);
    const float* values = workspace.residual.streams[row];
    if (!is_finite_row(compute.kernels, values, residual_width_)) finite = false;
  });
  return finite;
}

void Sublayer::add_to_sum(const Compute& compute, const Batch& batch,
                          const Workspace& workspace) const {
  evaluate(compute, batch, workspace);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    compute.kernels.add_scaled(workspace.sum[row], finish(compute, workspace, row), scale_,
                               hidden_size_);
  });
}

}  // namespace moe
