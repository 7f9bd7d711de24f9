#include "layers/heads/block_head.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

namespace moe {

BlockHead::BlockHead(const moe_block_head& description, const Parts& parts,
                     const Borrowed& borrowed)
    : DraftHead({description.output,
                 parts,
                 {borrowed.head.matrix,
                  description.logit_scale != 0 ? description.logit_scale : borrowed.head.scale,
                  description.logit_cap}}),
      limits_(parts.limits),
      embedding_(
          borrowed.embedding.replaced(description.embedding, description.embedding_scale, parts)),
      size_(limits_.hidden_size) {
  taps_ = {description.taps, description.taps_count, limits_};
  const auto causal = listed(description.causal, description.causal_count);
  causal_.assign(causal.begin(), causal.end());
  shape_ = {description.block_size, description.mask_token,
            description.first_row_drafts != 0 ? 0 : 1, false};
  require(shape_.rows > shape_.first_draft_row && shape_.rows <= MOE_MAX_DRAFT_TOKENS,
          "a head's block must hold a draft, and at most 32 tokens");
  require(shape_.filler >= 0 && shape_.filler < limits_.vocabulary_size,
          "a head's mask token is outside the vocabulary");
  require(description.layers_count == description.causal_count,
          "a head does not say of each layer whether it is causal");

  WeightSet& weights = parts.weights;
  context_ = weights.add_linear(description.context, size_, taps_.width());
  context_norm_ = weights.add_norm(description.context_norm, size_);
  for (const moe_layer& layer : listed(description.layers, description.layers_count)) {
    const moe_block& mixer = add_layer(layer, parts);
    require(mixer.latent_attention == nullptr &&
                (mixer.attention == nullptr || mixer.attention->indexer == nullptr),
            "a block head cannot have latent attention or an indexer");
  }
  if (const int count = description.convolutions_count; count != 0) {
    require(count == 2 * description.layers_count && limits_.streams == 1,
            "a head with convolutions has two in each layer, and one stream");
    for (const auto& each : listed(description.convolutions, count)) {
      convolutions_.emplace_back(each, parts);
    }
  }
  head_connection_ = make_connection(description.head_input, parts, true);
  if (description.markov != nullptr) add_markov(*description.markov, weights);
  if (description.selector != nullptr) selector_.emplace(*description.selector, parts);
}

void BlockHead::add_markov(const moe_markov& markov, WeightSet& weights) {
  const int rank = whole_groups(markov.rank, "the rank of a Markov head");
  markov_embedding_ = weights.add_matrix(markov.embedding, limits_.vocabulary_size, rank);
  markov_head_ = {weights.add_matrix(markov.head, output_.size(), rank)};
  confidence_ = weights.add_any_linear(markov.confidence, 1, size_ + rank);
  confidence_after_norm_ = markov.after_norm != 0;
}

void BlockHead::take_own_scratch(Arena& arena) {
  DraftHead::take_own_scratch(arena);
  if (selector_) selector_->take_scratch(arena);
  int width = 0;
  for (const BlockConvolution& each : convolutions_) width = std::max(width, each.width());
  if (width > 0) convolution_weights_ = Rows(arena, MOE_QUICK_STEP_TOKENS, width);
  if (markov_embedding_ == nullptr) return;
  features_ = Activations(arena, 1, size_ + markov_embedding_->columns);
  corrections_ = Rows(arena, 1, output_.size());
  chance_ = Rows(arena, 1, 1);
}

void BlockHead::take_scratch(Arena& arena) {
  tapped_ = Activations(arena, 0, limits_.step_tokens, taps_.width());
}

void BlockHead::remember(const Compute& compute, const Batch& batch, const Workspace& model) {
  Activations tapped = tapped_;
  tapped.floats = taps_.in(model.residual);
  compute.pool.for_rows(batch.rows(), [&](int row) { ready_for(compute, context_, tapped, row); });
  project(compute, tapped, {0, batch.rows()}, {{context_, model.input.floats}});
  compute.pool.for_rows(batch.rows(), [&](int row) {
    normalise(compute, context_norm_, model.input.floats[row], size_);
    compute.kernels.quantize(model.input.floats[row], size_, model.input.quantized(row));
  });
  for (size_t index = 0; index < sublayers_.size(); index += 2) {
    sublayers_[index].block().remember(compute, batch, model.input);
  }
}

void BlockHead::draft(const Compute& compute, const Batch& batch, const Workspace& workspace) {
  for (int row = 0; row < batch.rows(); ++row) {
    const auto [sequence, position] = batch.places[row];
    embedding_.read(sequence->tokens()[position], limits_.streams, workspace.residual.streams[row]);
  }
  for (size_t index = 0; index < sublayers_.size(); ++index) {
    Batch block = batch;
    block.sees_ahead = !causal_[index / 2];
    if (convolutions_.empty()) {
      sublayers_[index].run(compute, block, workspace);
    } else {
      convolutions_[index].run(compute, block, workspace, sublayers_[index], convolution_weights_);
    }
  }
  // The output head is the largest matrix, so it gets only the rows that are asked for.
  const Rows& streams = workspace.residual.streams;
  int kept = 0;
  for (const Segment& segment : batch.segments) {
    const int first = segment.first_row + shape_.first_draft_row;
    if (first != kept) {
      std::copy(streams[first], streams[first + segment.output_rows], streams[kept]);
    }
    kept += segment.output_rows;
  }
  head_connection_->read(compute, kept, workspace.residual, workspace.input, true);
}

float BlockHead::refine(const Compute& compute, const Workspace& workspace, int row,
                        int32_t previous, float* logits) const {
  const float chance =
      markov_embedding_ == nullptr ? 1 : apply_markov(compute, workspace, row, previous, logits);
  output_.spread(logits);
  if (selector_) selector_->select(compute, workspace.input, row, previous, logits);
  return chance;
}

float BlockHead::apply_markov(const Compute& compute, const Workspace& workspace, int row,
                              int32_t previous, float* logits) const {
  const Activations embedded = features_.from_column(size_);
  markov_embedding_->read_row(previous, embedded.floats[0]);
  ready_for(compute, markov_head_, embedded, 0);
  project(compute, embedded, {0, 1}, {{markov_head_, corrections_}});
  compute.kernels.add_scaled(logits, corrections_[0], 1, kernels::padded(output_.size()));
  if (confidence_.weight == nullptr) return 1;
  if (confidence_after_norm_) {
    std::copy_n(workspace.input.floats[row], size_, features_.floats[0]);
  } else {
    head_connection_->mix(compute, workspace.residual, row, features_.floats[0]);
  }
  ready_for(compute, confidence_, features_, 0);
  project(compute, features_, {0, 1}, {{confidence_, chance_}});
  return sigmoid(chance_[0][0]);
}

}  // namespace moe
