#include "layers/heads/block_head.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

namespace moe {

BlockHead::BlockHead(const moe_block_head& description, const Parts& parts,
                     const Borrowed& borrowed)
    : limits_(parts.limits),
      embedding_(description.embedding_scale == 0
                     ? borrowed.embedding
                     : borrowed.embedding.scaled(description.embedding_scale)),
      size_(limits_.hidden_size),
      shaping_{description.logit_scale, description.logit_cap} {
  const auto taps =
      listed(description.taps, checked_count(description.taps_count, "a head's taps"));
  const auto causal = listed(description.causal, description.causal_count);
  taps_.assign(taps.begin(), taps.end());
  causal_.assign(causal.begin(), causal.end());
  shape_ = {description.block_size, description.mask_token,
            description.first_row_drafts != 0 ? 0 : 1, false};
  require(shape_.rows > shape_.first_draft_row && shape_.rows <= MOE_MAX_DRAFT_TOKENS,
          "a head's block must hold a draft, and at most 32 tokens");
  require(shape_.filler >= 0 && shape_.filler < limits_.vocabulary_size,
          "a head's mask token is outside the vocabulary");
  require(description.layers_count == description.causal_count &&
              *std::min_element(taps_.begin(), taps_.end()) >= 0,
          "a head has a negative tap, or does not say of each layer whether it is causal");

  WeightSet& weights = parts.weights;
  context_ = weights.add_linear(description.context, size_, description.taps_count * size_);
  context_norm_ = weights.add_norm(description.context_norm, size_);
  for (const moe_layer& layer : listed(description.layers, description.layers_count)) {
    const moe_attention* attention = add_layer(layer, parts).attention;
    require(attention == nullptr || attention->indexer == nullptr,
            "a block head cannot have an indexer");
  }
  head_connection_ = make_connection(description.head_input, parts, true);
  if (const moe_markov* markov = description.markov) {
    const int rank = whole_groups(markov->rank, "the rank of a Markov head");
    markov_embedding_ = weights.add_matrix(markov->embedding, limits_.vocabulary_size, rank);
    markov_head_ = {weights.add_matrix(markov->head, limits_.vocabulary_size, rank)};
    confidence_ = weights.add_any_linear(markov->confidence, 1, size_ + rank);
  }
}

void BlockHead::take_own_scratch(Arena& arena) {
  if (markov_embedding_ == nullptr) return;
  features_ = Activations(arena, 1, size_ + markov_embedding_->columns);
  corrections_ = Rows(arena, 1, limits_.vocabulary_size);
  chance_ = Rows(arena, 1, 1);
}

void BlockHead::take_scratch(Arena& arena) {
  tapped_ = Activations(arena, 0, limits_.step_tokens, extra_columns());
}

// Keeps the mean of the streams.
void BlockHead::tap(const Compute& compute, int rows, int layer, const Residual& residual) const {
  const int streams = limits_.streams;
  for (int index = 0; index < static_cast<int>(taps_.size()); ++index) {
    if (taps_[index] != layer) continue;
    compute.pool.for_rows(rows, [&](int row) {
      float* mean = residual.streams[row] + (streams + index) * size_;
      std::fill_n(mean, size_, 0.0F);
      for (int stream = 0; stream < streams; ++stream) {
        compute.kernels.add_scaled(mean, residual.streams[row] + stream * size_,
                                   1 / static_cast<float>(streams), size_);
      }
    });
  }
}

void BlockHead::remember(const Compute& compute, const Batch& batch, const Workspace& model) {
  Activations tapped = tapped_;
  tapped.floats = model.residual.streams;
  tapped.floats.values += limits_.streams * size_;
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
    sublayers_[index].run(compute, block, workspace);
  }
  head_connection_->read(compute, batch.rows(), workspace.residual, workspace.input, true);
}

float BlockHead::refine(const Compute& compute, const Workspace& workspace, int row,
                        int32_t previous, float* logits) const {
  if (markov_embedding_ == nullptr) return 1;
  const Activations embedded = features_.from_column(size_);
  markov_embedding_->read_row(previous, embedded.floats[0]);
  ready_for(compute, markov_head_, embedded, 0);
  project(compute, embedded, {0, 1}, {{markov_head_, corrections_}});
  compute.kernels.add_scaled(logits, corrections_[0], 1, kernels::padded(limits_.vocabulary_size));
  if (confidence_.weight == nullptr) return 1;
  head_connection_->mix(compute, workspace.residual, row, features_.floats[0]);
  ready_for(compute, confidence_, features_, 0);
  project(compute, features_, {0, 1}, {{confidence_, chance_}});
  return sigmoid(chance_[0][0]);
}

}  // namespace moe
