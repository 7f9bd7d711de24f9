#include "layers/network.h"

#include <algorithm>

#include "layers/attention.h"
#include "layers/compressed_attention.h"
#include "layers/delta_net.h"
#include "layers/latent_attention.h"
#include "layers/ngram_embedding.h"

namespace moe {

Network::Network(const moe_network& description, const kernels::KvFormat& kv, int threads,
                 WeightSet& weights, Experts& experts)
    : limits_{description.embedding.columns, 1, threads, description.streams,
              description.embedding.rows},
      ropes_(weights),
      parts_{limits_, weights, experts, ropes_, kv, state_},
      embedding_(weights.add_matrix(description.embedding, vocabulary_size(), limits_.hidden_size)),
      embedding_scale_(description.embedding_scale),
      head_(weights.add_matrix(description.head, vocabulary_size(), limits_.hidden_size)),
      logit_scale_(description.logit_scale) {
  require(limits_.streams >= 1 && limits_.streams <= kMostStreams, "a model has 1 to 8 streams");
  head_connection_ = make_connection(description.head_input, parts_, true);
}

void Network::set_step_tokens(int step_tokens) {
  require(step_tokens >= 1 && step_tokens <= 1 << 14, "a step must hold from 1 to 16384 tokens");
  limits_.step_tokens = step_tokens;
}

int Network::most_tokens(bool may_pause) const {
  return may_pause ? limits_.step_tokens : std::min(limits_.step_tokens, MOE_QUICK_STEP_TOKENS);
}

std::unique_ptr<Block> Network::make_block(const moe_block& description) const {
  if (const auto* block = description.attention) return std::make_unique<Attention>(*block, parts_);
  if (const auto* block = description.latent_attention) {
    return std::make_unique<LatentAttention>(*block, parts_);
  }
  if (const auto* block = description.compressed_attention) {
    return std::make_unique<CompressedAttention>(*block, parts_);
  }
  if (const auto* block = description.delta_net) return std::make_unique<DeltaNet>(*block, parts_);
  if (const auto* block = description.mixture) return std::make_unique<Mixture>(*block, parts_);
  require(description.feed_forward != nullptr, "a layer lacks one of its blocks");
  return std::make_unique<DenseFeedForward>(*description.feed_forward, parts_);
}

void Network::add(std::unique_ptr<Connection> connection, float scale,
                  std::unique_ptr<Block> block) {
  const auto* mixture = dynamic_cast<const Mixture*>(block.get());
  const auto previous =
      std::find_if(sublayers_.rbegin(), sublayers_.rend(),
                   [](const Sublayer& other) { return other.mixture != nullptr; });
  if (mixture != nullptr && previous != sublayers_.rend())
    previous->next_mixture = sublayers_.size();
  if (block->keeps_state()) stateful_sublayers_ = sublayers_.size() + 1;
  sublayers_.push_back({std::move(connection), scale, std::move(block), mixture});
}

void Network::add(const moe_layer& layer) {
  if (layer.ngrams != nullptr)
    add(nullptr, 1, std::make_unique<NgramEmbedding>(*layer.ngrams, parts_));
  const auto add_block = [&](const moe_input& input, const moe_block& block) {
    std::unique_ptr<Connection> connection = make_connection(input, parts_, false);
    add(std::move(connection), layer.residual_scale, make_block(block));
  };
  add_block(layer.mixer_input, layer.mixer);
  add_block(layer.feed_forward_input, layer.feed_forward);
}

void Network::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  places_ = arena.take<Place>(tokens);
  const int width = limits_.streams * limits_.hidden_size;
  const Rows shares(arena, tokens, (2 + limits_.streams) * limits_.streams);
  long_residual_ = {Rows(arena, most_tokens(true), width), shares};
  short_residual_ = {Rows(arena, most_tokens(false), width), shares};
  input_ = Activations(arena, tokens, limits_.hidden_size);
  output_ = Rows(arena, tokens, limits_.hidden_size);
  for (Rope& rope : ropes_) rope.take_scratch(arena, limits_);

  const Arena shared = arena;
  const auto share = [&](auto& user) {
    Arena own = shared;
    user.take_scratch(own);
    if (own.used_bytes() > arena.used_bytes()) arena = own;
  };
  logits_ = Rows(arena, kLogitRows, vocabulary_size());
  share(*head_connection_);
  for (const Sublayer& sublayer : sublayers_) {
    if (sublayer.connection) share(*sublayer.connection);
    share(*sublayer.block);
  }
}

void Network::lay_out(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  int rows = 0;
  for (Segment& segment : pass.segments) {
    segment.first_row = rows;
    for (int i = 0; i < segment.rows; ++i) {
      places_[rows++] = {segment.sequence, segment.first_position + i};
    }
  }
  current_ = &pass;
  batch_ = {pass.segments, {places_, static_cast<size_t>(rows)}, &supervisor};
  residual_ = pass.may_pause ? long_residual_ : short_residual_;
  for (const Rope& rope : ropes_) rope.prepare(compute, batch_);
}

void Network::embed(const Place& place, int row) const {
  float* values = residual_.streams[row];
  const int width = limits_.hidden_size;
  embedding_->read_row(place.sequence->tokens()[place.position], values);
  multiply(values, width, embedding_scale_);
  std::fill(values + width, values + kernels::padded(width), 0.0F);
  for (int stream = 1; stream < limits_.streams; ++stream) {
    std::copy_n(values, width, values + stream * width);
  }
}

// Closes the gaps in the residual that removed segments, or unread rows, have left.
void Network::pack(std::vector<Segment>& segments, bool outputs_only) const {
  int target = 0;
  for (Segment& segment : segments) {
    const int skipped = outputs_only ? segment.rows - segment.output_rows : 0;
    segment.first_position += skipped;
    segment.rows -= skipped;
    const int source = segment.first_row + skipped;
    const Rows& streams = residual_.streams;
    if (source != target)
      std::copy(streams[source], streams[source + segment.rows], streams[target]);
    target += segment.rows;
  }
}

// One layer changes the residual little, so the next router can already tell most of its choices.
void Network::look_ahead(const Compute& compute, const Batch& batch, size_t index) const {
  const size_t next = sublayers_[index].next_mixture;
  if (next == 0 || !parts_.experts.store->takes_guesses()) return;
  const bool rows_will_go =
      next >= stateful_sublayers_ &&
      std::any_of(batch.segments.begin(), batch.segments.end(),
                  [](const Segment& segment) { return segment.output_rows < segment.rows; });
  if (rows_will_go) return;
  const Sublayer& sublayer = sublayers_[next];
  sublayer.connection->read(compute, batch.rows(), residual_, input_,
                            sublayer.mixture->router_wants_quantized_input());
  sublayer.mixture->guess(compute, batch, input_);
}

void Network::run(const Compute& compute, const Batch& batch, const Sublayer& sublayer) const {
  Block& block = *sublayer.block;
  if (!sublayer.connection) {
    block.run(compute, batch, {}, residual_.streams);
    return;
  }
  sublayer.connection->read(compute, batch.rows(), residual_, input_,
                            block.wants_quantized_input());
  block.run(compute, batch, input_, output_);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    sublayer.connection->write(compute, residual_, row, output_[row], sublayer.scale);
  });
}

void Network::prune(const Compute& compute, Pass& pass, Supervisor& supervisor, bool outputs_only) {
  const size_t removed = std::erase_if(
      pass.segments, [&](const Segment& segment) { return !supervisor.wants(segment); });
  if (removed == 0 && !outputs_only) return;
  pack(pass.segments, outputs_only);
  lay_out(compute, pass, supervisor);
}

void Network::begin(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  pass.next_sublayer = 0;
  pass.was_interrupted = false;
  lay_out(compute, pass, supervisor);
  for (const Sublayer& sublayer : sublayers_) sublayer.block->expect(compute, batch_);
  compute.pool.for_rows(batch_.rows(), [&](int row) { embed(batch_.places[row], row); });
}

bool Network::advance(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  if (current_ != &pass) {
    pass.was_interrupted = true;
    lay_out(compute, pass, supervisor);
  }
  prune(compute, pass, supervisor, false);
  if (batch_.rows() > 0) {
    // Another pass would evict what was read ahead, and it would be read twice.
    if (!pass.was_interrupted) look_ahead(compute, batch_, pass.next_sublayer);
    run(compute, batch_, sublayers_[pass.next_sublayer++]);
    // Past the last block with state, a token matters only if its logits do.
    prune(compute, pass, supervisor, pass.next_sublayer == stateful_sublayers_);
  }
  if (batch_.rows() == 0) {
    parts_.experts.store->drop_guesses();
    return false;
  }
  if (pass.next_sublayer < sublayers_.size()) return true;
  head_connection_->read(compute, batch_.rows(), residual_, input_, head_->format->quantized_input);
  return false;
}

const Rows& Network::logits(const Compute& compute, int first_row, int count) const {
  project(compute, input_, {first_row, count}, {{{head_, nullptr}, logits_}});
  if (logit_scale_ != 1) {
    compute.pool.for_rows(
        count, [&](int row) { multiply(logits_[row], vocabulary_size(), logit_scale_); });
  }
  return logits_;
}

}  // namespace moe
