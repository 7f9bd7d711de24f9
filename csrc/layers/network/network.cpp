#include "layers/network/network.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "layers/mixers/attention.h"
#include "layers/operations/finite.h"

namespace moe {

Network::Network(const moe_network& description, const kernels::KvFormat& kv, int threads,
                 WeightSet& weights, Experts& experts)
    : limits_{description.embedding.columns, 1, threads, description.streams,
              description.embedding.rows},
      ropes_(weights),
      parts_{limits_, weights, experts, ropes_, kv, state_},
      embedding_(description, parts_),
      head_{weights.add_matrix(description.head, vocabulary_size(), limits_.hidden_size),
            description.logit_scale, description.logit_cap} {
  require(limits_.streams >= 1 && limits_.streams <= kMostStreams, "a model has 1 to 8 streams");
  weights.watch(damage_);
  head_connection_ = make_connection(description.head_input, parts_, true);
  weights.watch(draft_damage_);
  draft_head_ =
      make_draft_head(description.draft_head, parts_, {embedding_, *head_connection_, head_});
  weights.watch(damage_);
  head_carried_bytes_ = state_.carried_bytes();
}

void Network::set_step_tokens(int step_tokens) {
  require(step_tokens >= 1 && step_tokens <= 1 << 14, "a step must hold from 1 to 16384 tokens");
  require(!draft_head_ || step_tokens >= MOE_MAX_DRAFT_TOKENS, "a step must hold a whole draft");
  require(!draft_head_ || draft_head_->last_tap() < layers(),
          "the draft head reads a layer that the model does not have");
  limits_.step_tokens = step_tokens;
}

int Network::most_tokens(bool may_pause) const {
  return may_pause ? limits_.step_tokens : std::min(limits_.step_tokens, MOE_QUICK_STEP_TOKENS);
}

void Network::add(Stage stage) {
  if (stage.keeps_state() || draft_head_) stateful_stages_ = stages_.size() + 1;
  stages_.push_back(std::move(stage));
  offloads_.push_back(nullptr);
}

void Network::add(const moe_layer& layer) {
  for (const moe_stage& stage : listed(layer.sublayers, layer.sublayers_count))
    add({stage, parts_});
  if (is_present(layer.gain)) add({layer.gain, parts_});
  layer_ends_.push_back(stages_.size() - 1);
  // Users name Experts by their layer, and a device plans one cache for each.
  int mixtures = 0;
  int attentions = 0;
  for (const Stage& stage : std::span(stages_).subspan(first_stage_of(layers() - 1))) {
    for (const Sublayer& each : stage.sublayers()) {
      mixtures += each.mixture() != nullptr ? 1 : 0;
      attentions += dynamic_cast<const Attention*>(&each.block()) != nullptr ? 1 : 0;
    }
  }
  require(std::max(mixtures, attentions) <= 1, "a layer has at most one Mixture and one Attention");
}

void Network::for_each_sublayer(FunctionRef<void(const Sublayer&)> use) const {
  for (const Stage& stage : stages_) {
    for (const Sublayer& sublayer : stage.sublayers()) use(sublayer);
  }
}

void Network::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  places_ = arena.take<Place>(tokens);
  const int width =
      limits_.streams * limits_.hidden_size + (draft_head_ ? draft_head_->extra_columns() : 0);
  const Rows shares(arena, tokens, (2 + limits_.streams) * limits_.streams);
  long_residual_ = {Rows(arena, most_tokens(true), width), shares};
  short_residual_ = {Rows(arena, most_tokens(false), width), shares};
  workspace_.input = Activations(arena, tokens, limits_.hidden_size);
  workspace_.output = Rows(arena, tokens, limits_.hidden_size);
  if (std::any_of(stages_.begin(), stages_.end(), std::mem_fn(&Stage::is_parallel))) {
    workspace_.sum = Rows(arena, tokens, limits_.hidden_size);
  }
  for (Rope& rope : ropes_) rope.take_scratch(arena, limits_);
  if (draft_head_) draft_head_->take_own_scratch(arena);

  SharedArena shared(arena);
  logits_ = Rows(arena, kLogitRows, vocabulary_size());
  shared.lend_to(*head_connection_);
  for_each_sublayer([&](const Sublayer& each) { each.take_scratch(shared); });
  if (draft_head_) draft_head_->take_shared_scratch(shared);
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
  batch_ = {pass.segments, {places_, static_cast<size_t>(rows)}, &supervisor, batch_.number + 1};
  workspace_.residual = pass.may_pause ? long_residual_ : short_residual_;
  for (const Rope& rope : ropes_) rope.prepare(compute, batch_);
}

// Closes the gaps in the residual that removed segments, or unread rows, have left.
void Network::pack(std::vector<Segment>& segments, bool outputs_only) const {
  int target = 0;
  for (Segment& segment : segments) {
    const int skipped = outputs_only ? segment.rows - segment.output_rows : 0;
    segment.first_position += skipped;
    segment.rows -= skipped;
    const int source = segment.first_row + skipped;
    const Rows& streams = workspace_.residual.streams;
    if (source != target)
      std::copy(streams[source], streams[source + segment.rows], streams[target]);
    target += segment.rows;
  }
}

bool Network::has_unread_rows() const {
  return std::any_of(batch_.segments.begin(), batch_.segments.end(),
                     [](const Segment& segment) { return segment.output_rows < segment.rows; });
}

// One layer changes the residual little, so the next router can already tell most of its choices.
void Network::look_ahead(const Compute& compute, size_t index, const Workspace& workspace) const {
  size_t next = index + 1;
  while (next < stages_.size() && stages_[next].routed() == nullptr) ++next;
  if (next == stages_.size() || (next >= stateful_stages_ && has_unread_rows())) return;
  const Sublayer& routed = *stages_[next].routed();
  routed.read_for_router(compute, batch_.rows(), workspace);
  routed.mixture()->prefetch(compute, batch_, workspace.input);
}

// Another pass would evict what an interrupted one read ahead, and it would be read twice.
bool Network::looks_ahead(const Pass& pass) const {
  return !pass.was_interrupted && parts_.experts.store->can_prefetch();
}

// Fails each segment that has a row which is not finite. A draft's row does not count: the step
// turns that draft down, and so fails exactly where it would have without drafts.
void Network::fail_spoiled(const Compute& compute, FunctionRef<Error(int row)> explain) const {
  const int width = limits_.streams * limits_.hidden_size;
  for (const Segment& segment : batch_.segments) {
    if (!batch_.supervisor->wants(segment)) continue;
    const int end = segment.first_row + segment.rows - segment.drafts;
    for (int row = segment.first_row; row < end; ++row) {
      if (is_finite_row(compute.kernels, workspace_.residual.streams[row], width)) continue;
      batch_.supervisor->fail(segment, std::make_exception_ptr(explain(row)));
      break;
    }
  }
}

int Network::layer_of(size_t stage) const {
  const auto end = std::lower_bound(layer_ends_.begin(), layer_ends_.end(), stage);
  return static_cast<int>(end - layer_ends_.begin());
}

void Network::blame(const Compute& compute, size_t index) const {
  const Stage& stage = stages_[index];
  const std::string place = "layer " + std::to_string(layer_of(index));
  // Only the last sublayer's input and choices are still at hand.
  const Mixture* mixture = stage.sublayers().back().mixture();
  fail_spoiled(compute, [&](int row) {
    if (stage.keeps_state()) {
      return not_finite(place, ". If there are none, kv_dtype=\"bf16\" has more range than f16");
    }
    const float* input = workspace_.input.floats[row];
    if (mixture == nullptr || !is_finite_row(compute.kernels, input, limits_.hidden_size)) {
      return not_finite(place);
    }
    const int expert = mixture->culprit(compute, row);
    return not_finite(expert < 0 ? place : place + ", Expert " + std::to_string(expert));
  });
}

// A device goes on until the host needs the residual.
size_t Network::end_of_offer(const Pass& pass) const {
  for (size_t end = pass.next_stage + 1;; ++end) {
    if (end == stages_.size() || offloads_[end] != offloads_[end - 1]) return end;
    if (end == stateful_stages_ && has_unread_rows()) return end;
    const bool is_tapped = draft_head_ && draft_head_->taps(layer_of(end - 1));
    if (starts_layer(end) && (pass.may_pause || is_tapped)) return end;
  }
}

bool Network::run_on_device(const Compute& compute, Pass& pass) {
  Offload* offload = offloads_[pass.next_stage];
  const auto prefetch = [&](size_t index, const Workspace& workspace) {
    look_ahead(compute, index, workspace);
  };
  const FunctionRef<void(size_t, const Workspace&)> ahead(prefetch);
  Offer offer{compute, batch_, workspace_, pass.next_stage, end_of_offer(pass)};
  offer.wants_logits = offer.end_stage == stages_.size() && offload == head_offload_ &&
                       batch_.rows() <= kLogitRows && covers(head_sizes_, batch_.rows()) &&
                       !has_unread_rows();
  if (looks_ahead(pass)) offer.look_ahead = &ahead;
  if (!offload->run(offer)) {
    pass.end_of_declined = offer.end_stage;
    return false;
  }
  if (offer.wants_logits) batch_with_logits_ = batch_.number;
  pass.next_stage = offer.end_stage;
  return true;
}

void Network::run_on_cpu(const Compute& compute, Pass& pass) const {
  const size_t index = pass.next_stage++;
  if (stages_[index].routed() != nullptr && looks_ahead(pass))
    look_ahead(compute, index, workspace_);
  if (!stages_[index].run(compute, batch_, workspace_)) blame(compute, index);
}

void Network::feed_draft_head(const Compute& compute, size_t index) const {
  const int layer = layer_of(index);
  if (!draft_head_ || layer_ends_[layer] != index) return;
  draft_head_->tap(compute, batch_.rows(), layer, workspace_.residual);
  if (index + 1 == stages_.size()) draft_head_->remember(compute, batch_, workspace_);
}

void Network::prune(const Compute& compute, Pass& pass, Supervisor& supervisor, bool outputs_only) {
  const size_t removed = std::erase_if(
      pass.segments, [&](const Segment& segment) { return !supervisor.wants(segment); });
  if (removed == 0 && !outputs_only) return;
  pack(pass.segments, outputs_only);
  lay_out(compute, pass, supervisor);
}

void Network::begin(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  pass.next_stage = pass.end_of_declined = 0;
  pass.was_interrupted = false;
  lay_out(compute, pass, supervisor);
  for_each_sublayer([&](const Sublayer& each) { each.block().expect(compute, batch_); });
  compute.pool.for_rows(batch_.rows(), [&](int row) {
    const auto [sequence, position] = batch_.places[row];
    embedding_.read(sequence->tokens()[position], limits_.streams,
                    workspace_.residual.streams[row]);
  });
  if (draft_head_) draft_head_->tap(compute, batch_.rows(), -1, workspace_.residual);
  if (damage_) {
    for (const Segment& segment : pass.segments) supervisor.fail(segment, damage_);
  }
  fail_spoiled(compute, [&](int row) {
    const auto [sequence, position] = batch_.places[row];
    return not_finite("the embedding of token " + std::to_string(sequence->tokens()[position]));
  });
}

bool Network::advance(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  if (current_ != &pass) {
    pass.was_interrupted = true;
    lay_out(compute, pass, supervisor);
  }
  prune(compute, pass, supervisor, false);
  if (batch_.rows() > 0) {
    if (offloads_[pass.next_stage] == nullptr || pass.next_stage < pass.end_of_declined) {
      run_on_cpu(compute, pass);
    } else if (!run_on_device(compute, pass)) {
      return true;  // so that segments whose state it has lost are removed first
    }
    feed_draft_head(compute, pass.next_stage - 1);
    // Past the last block with state, a token matters only if its logits do.
    prune(compute, pass, supervisor, pass.next_stage == stateful_stages_ && has_unread_rows());
  }
  if (batch_.rows() == 0) {
    parts_.experts.store->drop_prefetches();
    return false;
  }
  if (pass.next_stage < stages_.size()) return true;
  head_connection_->read(compute, batch_.rows(), workspace_.residual, workspace_.input,
                         head_.matrix->format->quantized_input);
  return false;
}

void Network::replay(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  lay_out(compute, pass, supervisor);
  for (size_t first = 0, end = 0; first < stages_.size(); first = end) {
    Offload* offload = offloads_[first];
    while (end < stages_.size() && offloads_[end] == offload) ++end;
    if (offload != nullptr && offload->replay({compute, batch_, workspace_, first, end})) continue;
    for (const Stage& stage : std::span(stages_).subspan(first, end - first)) {
      for (const Sublayer& each : stage.sublayers()) each.block().replay(compute, batch_);
    }
  }
  if (draft_head_) draft_head_->replay(compute, batch_);
}

void Network::draft(const Compute& compute, Pass& pass, Supervisor& supervisor) {
  if (draft_damage_) std::rethrow_exception(draft_damage_);
  lay_out(compute, pass, supervisor);
  draft_head_->draft(compute, batch_, workspace_);
}

const Rows& Network::draft_logits(const Compute& compute, int first_row, int count) const {
  return logits(compute, first_row, count, draft_head_->output().head());
}

const Rows& Network::logits(const Compute& compute, int first_row, int count) const {
  return logits(compute, first_row, count, head_);
}

const Rows& Network::logits(const Compute& compute, int first_row, int count,
                            const OutputHead& head) const {
  Rows input = workspace_.input.floats;
  input.values = input[first_row];
  const bool is_offloaded = covers(head_sizes_, count) && head.matrix == head_.matrix;
  if (is_offloaded && batch_with_logits_ == batch_.number) {
    head_offload_->copy_logits(compute, count, logits_);
  } else if (!is_offloaded || !head_offload_->run_head(compute, input, count, logits_)) {
    project(compute, workspace_.input, {first_row, count}, {{{head.matrix, nullptr}, logits_}});
  }
  if (head.scale == 1 && head.cap == 0) return logits_;
  compute.pool.for_rows(count, [&](int row) {
    multiply(logits_[row], head.matrix->rows, head.scale);
    if (head.cap != 0) compute.kernels.soft_cap(logits_[row], head.matrix->rows, head.cap);
  });
  return logits_;
}

}  // namespace moe
