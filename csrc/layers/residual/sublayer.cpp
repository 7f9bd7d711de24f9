#include "layers/residual/sublayer.h"

#include <atomic>

#include "layers/feed_forwards/mixture.h"
#include "layers/mixers/attention.h"
#include "layers/mixers/compressed_attention.h"
#include "layers/mixers/delta_net.h"
#include "layers/mixers/latent_attention.h"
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
  if (const auto* block = description.mixture) return std::make_unique<Mixture>(*block, parts);
  require(description.feed_forward != nullptr, "a layer lacks one of its blocks");
  return std::make_unique<DenseFeedForward>(*description.feed_forward, parts);
}

}  // namespace

Sublayer::Sublayer(const moe_input& input, const moe_block& block, float scale, const Parts& parts)
    : connection_(make_connection(input, parts, false)),
      scale_(scale),
      residual_width_(parts.limits.streams * parts.limits.hidden_size),
      block_(make_block(block, parts)) {}

void Sublayer::take_scratch(SharedArena& arena) const {
  if (connection_) arena.lend_to(*connection_);
  arena.lend_to(*block_);
}

void Sublayer::read(const Compute& compute, int rows, const Workspace& workspace,
                    bool quantize) const {
  connection_->read(compute, rows, workspace.residual, workspace.input, quantize);
}

bool Sublayer::run(const Compute& compute, const Batch& batch, const Workspace& workspace) const {
  if (!connection_) {
    block_->run(compute, batch, {}, workspace.residual.streams);
    return true;
  }
  if (offload_ == nullptr || !offload_->run(compute, batch, workspace)) {
    read(compute, batch.rows(), workspace, block_->wants_quantized_input());
    block_->run(compute, batch, workspace.input, workspace.output);
  }
  std::atomic<bool> finite = true;
  compute.pool.for_rows(batch.rows(), [&](int row) {
    connection_->write(compute, workspace.residual, row, workspace.output[row], scale_);
    const float* values = workspace.residual.streams[row];
    if (!is_finite_row(compute.kernels, values, residual_width_)) finite = false;
  });
  return finite;
}

}  // namespace moe
