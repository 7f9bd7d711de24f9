#include "layers/network.h"

#include <algorithm>

#include "layers/attention.h"
#include "layers/feed_forward.h"
#include "layers/products.h"
#include "support/error.h"

namespace moe {

Network::Network(const moe_model_options& options, const kernels::Kernels& kernels, int threads,
                 WeightSet& weights, Experts& experts)
    : limits_{options.embedding.columns, 1, threads},
      weights_(weights),
      experts_(experts),
      kv_(kernels::find_kv_format(kernels, options.kv_dtype != nullptr ? options.kv_dtype : "")),
      embedding_(
          weights.add_matrix(options.embedding, options.embedding.rows, limits_.hidden_size)),
      embedding_scale_(options.embedding_scale),
      final_norm_(add_norm(options.final_norm)),
      head_(weights.add_matrix(options.head, embedding_->rows, limits_.hidden_size)),
      logit_scale_(options.logit_scale) {
  require(kv_ != nullptr, "kv_dtype must be f16, bf16 or f32");
}

void Network::set_step_tokens(int step_tokens) {
  require(step_tokens >= 1 && step_tokens <= 1 << 14, "a step must hold from 1 to 16384 tokens");
  limits_.step_tokens = step_tokens;
}

Network::Norm Network::add_norm(const moe_norm& description) {
  return {weights_.add_vector(description.weight, limits_.hidden_size), description.epsilon};
}

void Network::add_block(const moe_residual& residual, std::unique_ptr<Block> block) {
  sublayers_.push_back({add_norm(residual.norm), residual.scale, std::move(block)});
  if (sublayers_.back().block->keeps_state()) stateful_sublayers_ = sublayers_.size();
}

void Network::add(const moe_residual& residual, const moe_attention& description) {
  const auto known = std::find_if(ropes_.begin(), ropes_.end(),
                                  [&](const Rope& rope) { return rope.matches(description.rope); });
  const Rope& rope =
      known != ropes_.end() ? *known : ropes_.emplace_back(description.rope, weights_);
  auto block = std::make_unique<Attention>(description, limits_, weights_, rope, *kv_, page_bytes_);
  page_bytes_ += block->page_bytes();
  add_block(residual, std::move(block));
}

void Network::add(const moe_residual& residual, const moe_feed_forward& description) {
  add_block(residual, std::make_unique<DenseFeedForward>(description, limits_, weights_));
}

void Network::add(const moe_residual& residual, const moe_mixture& description) {
  auto block = std::make_unique<Mixture>(description, limits_, weights_, experts_);
  const Mixture* mixture = block.get();
  add_block(residual, std::move(block));
  const auto previous =
      std::find_if(sublayers_.rbegin(), sublayers_.rend(),
                   [](const Sublayer& other) { return other.mixture != nullptr; });
  if (previous != sublayers_.rend()) previous->next_mixture = sublayers_.size() - 1;
  sublayers_.back().mixture = mixture;
}

void Network::take_scratch(Arena& arena) {
  places_ = arena.take<Place>(limits_.step_tokens);
  residual_ = Rows(arena, limits_.step_tokens, limits_.hidden_size);
  normalised_ = Activations(arena, limits_.step_tokens, limits_.hidden_size);
  update_ = Rows(arena, limits_.step_tokens, limits_.hidden_size);
  for (Rope& rope : ropes_) rope.take_scratch(arena, limits_);

  const Arena shared = arena;
  logits_ = Rows(arena, kLogitRows, vocabulary_size());
  for (const Sublayer& sublayer : sublayers_) {
    Arena own = shared;
    sublayer.block->take_scratch(own);
    if (own.used_bytes() > arena.used_bytes()) arena = own;
  }
}

Batch Network::lay_out(const Compute& compute, std::vector<Segment>& segments,
                       Supervisor& supervisor) const {
  int rows = 0;
  for (Segment& segment : segments) {
    segment.first_row = rows;
    for (int i = 0; i < segment.rows; ++i) {
      places_[rows++] = {segment.sequence, segment.first_position + i};
    }
  }
  const Batch batch{segments, {places_, static_cast<size_t>(rows)}, &supervisor};
  for (const Rope& rope : ropes_) rope.prepare(compute, batch);
  return batch;
}

void Network::embed(const Place& place, int row) const {
  float* values = residual_[row];
  const int width = limits_.hidden_size;
  embedding_->read_row(place.sequence->tokens()[place.position], values);
  std::transform(values, values + width, values,
                 [scale = embedding_scale_](float value) { return value * scale; });
  std::fill(values + width, values + kernels::padded(width), 0.0F);
}

// Closes the gaps in the residual that removed segments, or unread rows, have left.
void Network::pack(std::vector<Segment>& segments, bool outputs_only) const {
  int target = 0;
  for (Segment& segment : segments) {
    const int skipped = outputs_only ? segment.rows - segment.output_rows : 0;
    segment.first_position += skipped;
    segment.rows -= skipped;
    const int source = segment.first_row + skipped;
    if (source != target) {
      std::copy(residual_[source], residual_[source + segment.rows], residual_[target]);
    }
    target += segment.rows;
  }
}

void Network::normalise(const Compute& compute, int rows, const Norm& norm, bool quantize) const {
  compute.pool.for_rows(rows, [&](int row) {
    float* values = normalised_.floats[row];
    compute.kernels.rms_norm(residual_[row], norm.weight->values, limits_.hidden_size, norm.epsilon,
                             values);
    if (quantize) compute.kernels.quantize(values, limits_.hidden_size, normalised_.quantized(row));
  });
}

// One layer changes the residual little, so the next router can already tell most of its choices.
void Network::look_ahead(const Compute& compute, const Batch& batch, size_t index) const {
  const size_t next = sublayers_[index].next_mixture;
  if (next == 0 || !experts_.store->takes_guesses()) return;
  const bool rows_will_go =
      next >= stateful_sublayers_ &&
      std::any_of(batch.segments.begin(), batch.segments.end(),
                  [](const Segment& segment) { return segment.output_rows < segment.rows; });
  if (rows_will_go) return;
  const Sublayer& sublayer = sublayers_[next];
  normalise(compute, batch.rows(), sublayer.norm, sublayer.mixture->router_wants_quantized_input());
  sublayer.mixture->guess(compute, batch.rows(), normalised_);
}

void Network::forward(const Compute& compute, std::vector<Segment>& segments,
                      Supervisor& supervisor) {
  Batch batch = lay_out(compute, segments, supervisor);
  compute.pool.for_rows(batch.rows(), [&](int row) { embed(batch.places[row], row); });

  for (size_t index = 0;; ++index) {
    const size_t removed =
        std::erase_if(segments, [&](const Segment& segment) { return !supervisor.wants(segment); });
    // Past the last block with state, a token matters only if its logits do.
    const bool outputs_only = index == stateful_sublayers_;
    if (removed > 0 || outputs_only) {
      pack(segments, outputs_only);
      batch = lay_out(compute, segments, supervisor);
    }
    if (batch.rows() == 0) return;
    if (index == sublayers_.size()) break;

    look_ahead(compute, batch, index);
    const Sublayer& sublayer = sublayers_[index];
    normalise(compute, batch.rows(), sublayer.norm, sublayer.block->wants_quantized_input());
    sublayer.block->run(compute, batch, normalised_, update_);
    compute.pool.for_rows(batch.rows(), [&](int row) {
      compute.kernels.add_scaled(residual_[row], update_[row], sublayer.scale, limits_.hidden_size);
    });
  }
  normalise(compute, batch.rows(), final_norm_, head_->format->quantized_input);
}

const Rows& Network::logits(const Compute& compute, int first_row, int count) const {
  project(compute, normalised_, {first_row, count}, {{{head_, nullptr}, logits_}});
  if (logit_scale_ != 1) {
    compute.pool.for_rows(count, [&](int row) {
      std::transform(logits_[row], logits_[row] + vocabulary_size(), logits_[row],
                     [scale = logit_scale_](float value) { return value * scale; });
    });
  }
  return logits_;
}

}  // namespace moe
