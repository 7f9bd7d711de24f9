#include "engine/step.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "layers/operations/finite.h"
#include "support/floats.h"

namespace moe {

Step::Step(const Engine& engine, std::shared_ptr<Model> model, std::shared_ptr<Controls> controls,
           bool is_long, uint64_t ticket)
    : engine_(engine), model_(std::move(model)), controls_(std::move(controls)), ticket_(ticket) {
  require(model_->loaded(), "the model is not loaded");
  pass_.may_pause = is_long;
  replay_.segments.reserve(controls_->length_limits.size());
  pass_.segments.reserve(controls_->length_limits.size());
}

void Step::add(const moe_entry& description, std::shared_ptr<Sequence> sequence) {
  const Network& network = model_->network();
  const int count = description.token_count;
  require(sequence->pools() == model_->pools(), "a sequence belongs to another model");
  require(std::none_of(entries_.begin(), entries_.end(),
                       [&](const Entry& entry) { return entry.sequence == sequence; }),
          "a sequence appears twice in one step");
  require(description.tokens != nullptr && count >= 1 &&
              count <= network.most_tokens(pass_.may_pause) - token_count_,
          "a step has an empty entry, or more tokens than it may hold");
  require(description.first_position >= 0 && description.first_position <= INT32_MAX / 2 &&
              description.whole_length >= 0 && description.prompt_length >= 0,
          "a position is out of range");
  require(description.logit_rows >= 0 && description.logit_rows <= count &&
              (description.logit_rows == 0 || description.logits != nullptr),
          "an entry asks for logits that it cannot have");

  const int drafts = description.draft_count;
  require(drafts == 0 || (drafts == count - 1 && drafts <= MOE_MAX_DRAFT_TOKENS &&
                          description.sampling != nullptr && description.logit_rows == 0),
          "drafts must follow one token of an entry that samples");

  Entry entry{std::move(sequence),
              description.first_position,
              {description.tokens, description.tokens + count},
              std::nullopt,
              description.logits,
              description.logit_rows,
              description.whole_length,
              {description.prompt_length},
              drafts,
              std::vector<Outcome>(std::max(drafts + 1, description.logit_rows)),
              description.output};
  require(entry.output == MOE_OUTPUT_LOGITS || description.sampling == nullptr,
          "an entry that samples can give only logits");
  if (entry.output == MOE_OUTPUT_LOGPROB && entry.logit_rows > 0) {
    require(description.targets != nullptr, "an entry lacks its targets");
    entry.targets.assign(description.targets, description.targets + entry.logit_rows);
  }
  std::transform(description.marks, description.marks + MOE_MARKS, entry.landmarks.marks.begin(),
                 [](int mark) { return std::max(mark, 0); });
  const auto is_token = [&](int32_t token) {
    return token >= 0 && token < network.vocabulary_size();
  };
  require(std::all_of(entry.tokens.begin(), entry.tokens.end(), is_token) &&
              std::all_of(entry.targets.begin(), entry.targets.end(), is_token),
          "a token is outside the vocabulary");
  if (description.sampling != nullptr) {
    entry.sampling.emplace(*description.sampling, network.vocabulary_size());
    if (const uint32_t* masks = description.masks; masks != nullptr) {
      entry.masks.assign(masks, masks + (drafts + 1) * entry.sampling->mask_words());
    }
  }
  controls_->length_limits.at(entries_.size()) = description.length_limit;
  entries_.push_back(std::move(entry));
  token_count_ += count;
}

bool Step::may_run(int index) const {
  const Entry& entry = entries_[index];
  const int length = entry.first_position + static_cast<int>(entry.tokens.size()) - entry.drafts;
  return !entry.tokens.empty() && length <= controls_->length_limits[index] && !engine_.stopping();
}

bool Step::wants(const Segment& segment) {
  Entry& entry = entries_[segment.entry];
  entry.dropped = entry.dropped || !may_run(segment.entry) || entry.sequence->has_lost_start();
  if (entry.dropped && pass_.may_pause) leave(segment.entry);
  return !entry.dropped;
}

void Step::fail(const Segment& segment, const std::exception_ptr& cause) {
  if (!wants(segment)) return;
  moe_message message;
  const moe_status status = explain(cause, message);
  fail(segment.entry, status, message.text);
}

// Returns false, and ends the entry, if its sequence cannot go on from where it starts.
bool Step::go_to_start(int index) {
  Entry& entry = entries_[index];
  if (entry.sequence->in_pass) {
    fail(index, MOE_BAD_ARGUMENT, "a sequence is in two steps at once");
    return false;
  }
  entry.sequence->cut_back(entry.first_position);
  if (entry.sequence->length() == entry.first_position) return true;
  leave(index);
  return false;
}

void Step::stage() {
  pass_.segments.clear();
  for (int index = 0; index < static_cast<int>(entries_.size()); ++index) {
    if (!may_run(index)) {
      if (pass_.may_pause) leave(index);
      continue;
    }
    Entry& entry = entries_[index];
    entry.dropped = false;
    if (!go_to_start(index)) continue;
    moe_message message;
    const moe_status status = guarded(message, [&] {
      entry.sequence->begin(entry.tokens, entry.drafts, entry.landmarks, entry.whole_length);
    });
    if (status != MOE_OK) {
      fail(index, status, message.text);
      continue;
    }
    entry.sequence->in_pass = entry.holds_sequence = true;
    pass_.segments.push_back({
        .sequence = entry.sequence.get(),
        .first_position = entry.first_position,
        .first_row = 0,
        .rows = static_cast<int>(entry.tokens.size()),
        .output_rows = std::max(entry.logit_rows, entry.sampling ? entry.drafts + 1 : 0),
        .entry = index,
        .drafts = entry.drafts,
    });
  }
}

void Step::read_row(const Compute& compute, const Sampler& sampler, int row, const float* logits) {
  const Segment& segment = *std::partition_point(
      pass_.segments.begin(), pass_.segments.end(),
      [&](const Segment& earlier) { return earlier.first_row + earlier.rows <= row; });
  Entry& entry = entries_[segment.entry];
  const int offset = row - segment.first_row;
  const Network& network = model_->network();
  const bool is_hidden = entry.output == MOE_OUTPUT_HIDDEN;
  const float* values = is_hidden ? network.hidden(row) : logits;
  const int width = is_hidden ? network.limits().hidden_size : network.vocabulary_size();
  Outcome& outcome = entry.outcomes[offset];
  outcome.finite = all_finite(values, width);
  if (!outcome.finite) return;
  if (!entry.targets.empty()) {
    entry.logits[offset] = sampler.logprob(compute.kernels, {values, static_cast<size_t>(width)},
                                           entry.targets[offset]);
  } else if (entry.logit_rows > 0) {
    std::copy_n(values, width, entry.logits + static_cast<size_t>(offset) * width);
  }
  if (const int draw = offset - (segment.rows - 1 - entry.drafts); entry.sampling && draw >= 0) {
    const size_t words = entry.masks.empty() ? 0 : entry.sampling->mask_words();
    const auto mask = std::span(entry.masks).subspan(draw * words, words);
    const auto history = entry.sequence->tokens().first(segment.first_position + offset + 1);
    outcome.draw = sampler.draw(compute.kernels, logits, logits, *entry.sampling, history, mask);
  }
}

bool Step::needs_logits(int first_row, int count) const {
  return std::any_of(pass_.segments.begin(), pass_.segments.end(), [&](const Segment& segment) {
    return entries_[segment.entry].output != MOE_OUTPUT_HIDDEN &&
           std::max(segment.first_row, first_row) <
               std::min(segment.first_row + segment.rows, first_row + count);
  });
}

// Returns false if it stopped early because nothing was wanted any more.
bool Step::read_outputs(const Compute& compute) {
  const std::span<const Sampler> samplers = model_->samplers();
  const int rows = pass_.segments.back().first_row + pass_.segments.back().rows;
  for (int first = 0; first < rows; first += Network::kLogitRows) {
    if (first > 0 && std::none_of(pass_.segments.begin(), pass_.segments.end(),
                                  [&](const Segment& segment) { return may_run(segment.entry); })) {
      return false;
    }
    const int count = std::min(Network::kLogitRows, rows - first);
    const Rows* logits =
        needs_logits(first, count) ? &model_->network().logits(compute, first, count) : nullptr;
    const int lanes = std::min(count, static_cast<int>(samplers.size()));
    compute.pool.run(lanes, [&](int lane, int /*thread*/) {
      for (int row = lane; row < count; row += lanes) {
        read_row(compute, samplers[lane], first + row,
                 logits == nullptr ? nullptr : (*logits)[row]);
      }
    });
  }
  return true;
}

// Returns how many drafts stand. One whose own row fails does not, so that the failure comes
// exactly where it would have without drafts.
int Step::accepted(const Entry& entry) {
  int count = 0;
  for (; count < entry.drafts; ++count) {
    const Outcome& here = entry.outcomes[count];
    const Outcome& next = entry.outcomes[count + 1];
    const int32_t draft = entry.tokens[count + 1];
    if (!here.finite || here.draw.chosen.token != draft || entry.sampling->stops_at(draft) ||
        !next.finite || next.draw.chosen.token < 0) {
      break;
    }
  }
  return count;
}

void Step::take_back_drafts(const Compute& compute) {
  replay_.segments.clear();
  for (const Segment& segment : pass_.segments) {
    const Entry& entry = entries_[segment.entry];
    const int rows = 1 + accepted(entry);
    if (rows > entry.drafts) continue;
    entry.sequence->take_back(entry.first_position + rows);
    replay_.segments.push_back({segment.sequence, entry.first_position, 0, rows, 0, segment.entry});
  }
  if (!replay_.segments.empty() && model_->pools()->layout.carried_bytes() > 0) {
    model_->network().replay(compute, replay_, *this);
  }
}

void Step::commit(const Segment& segment) {
  const int index = segment.entry;
  Entry& entry = entries_[index];
  const int count = accepted(entry);
  const auto outcomes =
      std::span(entry.outcomes).first(entry.drafts > 0 ? count + 1 : segment.rows);
  const Draw draw = entry.sampling ? outcomes.back().draw : Draw{};
  if (!std::all_of(outcomes.begin(), outcomes.end(), std::mem_fn(&Outcome::finite))) {
    fail(index, MOE_NOT_FINITE, not_finite("the output head").what());
    return;
  }
  if (entry.sampling && draw.chosen.token < 0) {
    fail(index, MOE_BAD_ARGUMENT, "logit_bias rules out every token that may come next");
    return;
  }
  entry.sequence->commit();
  entry.first_position = entry.sequence->length();
  end(index);
  entry.logit_rows = entry.drafts = 0;
  if (entry.sampling && entry.masks.empty() && !entry.sampling->stops_at(draw.chosen.token)) {
    entry.tokens.push_back(draw.chosen.token);
  }
  for (const Outcome& outcome : outcomes.first(count)) {
    engine_.events()->post(
        {.ticket = ticket_, .kind = MOE_EVENT_DRAFTED, .entry = index, .draw = outcome.draw});
  }
  report(index, MOE_EVENT_EVALUATED, draw);
}

void Step::report(int index, moe_event_kind kind, const Draw& draw) {
  const Sequence& sequence = *entries_[index].sequence;
  const std::chrono::duration<float> spent = std::chrono::steady_clock::now() - pass_start_;
  engine_.events()->post({.ticket = ticket_,
                          .kind = kind,
                          .entry = index,
                          .count = static_cast<uint64_t>(sequence.length()),
                          .draw = draw,
                          .checkpoints = sequence.checkpoints(),
                          .paged_length = sequence.paged_length(),
                          .seconds = spent.count()});
}

void Step::let_go(Entry& entry) {
  if (std::exchange(entry.holds_sequence, false)) entry.sequence->in_pass = false;
}

void Step::end(int index) {
  entries_[index].tokens.clear();
  let_go(entries_[index]);
}

void Step::leave(int index) {
  if (entries_[index].tokens.empty()) return;
  end(index);
  report(index, MOE_EVENT_LEFT, {});
}

void Step::fail(int index, moe_status status, const std::string& message) {
  end(index);
  engine_.events()->post({.ticket = ticket_,
                          .kind = MOE_EVENT_FAILED,
                          .entry = index,
                          .status = status,
                          .message = message});
}

// Returns false if it has only paused.
bool Step::run_pass(const Compute& compute) {
  Network& network = model_->network();
  const Phase phase = std::exchange(phase_, Phase::kBetweenPasses);
  if (phase != Phase::kPaused) {
    pass_start_ = std::chrono::steady_clock::now();
    if (phase != Phase::kStaged) stage();
    if (pass_.segments.empty()) return true;
    if (phase == Phase::kNew) {
      phase_ = Phase::kStaged;
      return false;
    }
    network.begin(compute, pass_, *this);
  }
  while (network.advance(compute, pass_, *this)) {
    if (!pass_.may_pause) continue;
    phase_ = Phase::kPaused;
    return false;
  }
  if (pass_.segments.empty()) return true;
  if (read_outputs(compute)) {
    model_->count_step();
    take_back_drafts(compute);
    for (const Segment& segment : pass_.segments) {
      // A replay from lost state has given nonsense. The entry goes back to an earlier checkpoint.
      if (!segment.sequence->has_lost_start()) commit(segment);
    }
  } else if (pass_.may_pause) {
    for (const Segment& segment : pass_.segments) leave(segment.entry);
  }
  return true;
}

bool Step::advance(const Compute& compute) {
  bool paused = false;
  moe_message message;
  const moe_status status = guarded(message, [&] { paused = !run_pass(compute); });
  bool more = paused;
  for (int index = 0; index < static_cast<int>(entries_.size()); ++index) {
    Entry& entry = entries_[index];
    // Only a lack of memory gets here, and the ticket must still end.
    if (status != MOE_OK && !entry.tokens.empty()) fail(index, status, message.text);
    if (!paused) let_go(entry);
    // The host may want the memory of an entry that has ended.
    if (entry.tokens.empty()) entry.sequence.reset();
    more = more || (controls_->repeat && may_run(index));
  }
  if (more) return true;
  if (pass_.may_pause) model_->has_long_step() = false;
  engine_.events()->finish(ticket_);
  return false;
}

}  // namespace moe
