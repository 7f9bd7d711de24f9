#include "engine/drafting.h"

#include "support/floats.h"

namespace moe {

Drafting::Drafting(const Engine& engine, std::shared_ptr<Model> model, uint64_t ticket)
    : engine_(engine), model_(std::move(model)), ticket_(ticket) {
  require(model_->loaded() && model_->network().draft_head() != nullptr,
          "the model has no draft head");
}

void Drafting::add(std::shared_ptr<Sequence> source, const moe_draft_request& request) {
  const int vocabulary = model_->network().vocabulary_size();
  require(source->pools() == model_->pools(), "the sequence belongs to another model");
  require(request.length >= 1 && request.latest_token >= 0 && request.latest_token < vocabulary &&
              request.count >= 1 && request.count <= MOE_MAX_DRAFT_TOKENS,
          "a draft's length, token or count is out of range");
  entries_.push_back({std::move(source), request, {request.sampling, vocabulary}});
}

void Drafting::fail(const Segment& segment, const std::exception_ptr& cause) {
  if (std::exchange(entries_[segment.entry].is_done, true)) return;
  moe_message message;
  const moe_status status = explain(cause, message);
  engine_.events()->post({.ticket = ticket_,
                          .kind = MOE_EVENT_FAILED,
                          .entry = segment.entry,
                          .status = status,
                          .message = message.text});
}

void Drafting::start(Entry& entry) const {
  entry.aside = std::make_unique<Sequence>(model_->pools());
  entry.aside->share(*entry.source, entry.request.length);
  entry.is_done = entry.aside->length() != entry.request.length;
  if (entry.is_done) return;
  entry.history.assign(entry.aside->tokens().begin(), entry.aside->tokens().end());
  entry.history.push_back(entry.request.latest_token);
  // The head's carried state comes first, and the model's may be a hundred megabytes.
  entry.carried.resize(model_->network().head_carried_bytes());
  entry.next_carried.resize(entry.carried.size());
  entry.aside->copy_carried(entry.carried);
}

// Adds the entry's next rows to the pass. If it has no memory for them, it fails alone.
void Drafting::stage(int index, Pass& pass) {
  Entry& entry = entries_[index];
  const DraftHead::Shape& shape = model_->network().draft_head()->shape();
  Segment segment{nullptr, 0, 0, shape.rows, 0, index};
  try {
    if (!entry.aside) start(entry);
    if (entry.is_done) return;
    std::vector<int32_t> tokens(shape.rows, shape.filler);
    tokens.front() = entry.history.back();
    entry.aside->begin_aside(tokens, entry.carried.data(), entry.next_carried.data());
  } catch (...) {
    fail(segment, std::current_exception());
    return;
  }
  segment.sequence = entry.aside.get();
  segment.first_position = entry.aside->length();
  segment.output_rows =
      std::min(shape.rows - shape.first_draft_row, entry.request.count - entry.drawn());
  pass.segments.push_back(segment);
}

bool Drafting::draw(const Compute& compute, int index, int row, float* logits) {
  Entry& entry = entries_[index];
  const Network& network = model_->network();
  const int vocabulary = network.vocabulary_size();
  const float chance = network.refine_draft(compute, row, entry.history.back(), logits);
  if (!(chance >= entry.request.least_chance) || !all_finite(logits, vocabulary)) return false;
  if (entry.request.logits != nullptr) {
    std::copy_n(logits, vocabulary,
                entry.request.logits + static_cast<size_t>(entry.drawn()) * vocabulary);
  }
  const Sampler& sampler = model_->samplers().front();
  const int32_t token =
      sampler.draw(compute.kernels, logits, logits, entry.sampling, entry.history, {}).chosen.token;
  if (token < 0) return false;
  entry.history.push_back(token);
  engine_.events()->post(
      {.ticket = ticket_, .kind = MOE_EVENT_DRAFTED, .entry = index, .draw = {{token, chance}}});
  return entry.drawn() < entry.request.count && !entry.sampling.stops_at(token);
}

void Drafting::run_pass(const Compute& compute, Pass& pass) {
  Network& network = model_->network();
  network.draft(compute, pass, *this);
  int rows = 0;
  for (const Segment& segment : pass.segments) rows += segment.output_rows;

  const Rows* logits = nullptr;
  int row = 0;
  for (const Segment& segment : pass.segments) {
    Entry& entry = entries_[segment.entry];
    for (const int end = row + segment.output_rows; row < end; ++row) {
      const int within = row % Network::kLogitRows;
      if (within == 0) {
        logits = &network.draft_logits(compute, row, std::min(Network::kLogitRows, rows - row));
      }
      entry.is_done = !wants(segment) || !draw(compute, segment.entry, row, (*logits)[within]);
    }
    entry.is_done = entry.is_done || !network.draft_head()->shape().chains;
    if (entry.is_done) continue;
    entry.aside->commit();
    entry.carried.swap(entry.next_carried);
  }
}

void Drafting::run(const Compute& compute) {
  const Network& network = model_->network();
  const size_t most_segments = network.most_tokens(false) / network.draft_head()->shape().rows;
  while (!engine_.stopping()) {
    Pass pass;
    for (size_t index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      if (!entry.is_done && pass.segments.size() < most_segments) {
        stage(static_cast<int>(index), pass);
      }
      if (entry.is_done) entry.aside.reset();
    }
    if (pass.segments.empty()) return;
    run_pass(compute, pass);
  }
}

}  // namespace moe
