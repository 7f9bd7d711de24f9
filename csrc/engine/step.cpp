#include "engine/step.h"

#include <algorithm>
#include <atomic>
#include <bit>

namespace moe {
namespace {

bool all_finite(const float* values, int count) {
  constexpr uint32_t kExponent = 0x7F800000;
  uint32_t carries = 0;  // a full exponent carries into the sign bit
  for (int i = 0; i < count; ++i) {
    carries |= (std::bit_cast<uint32_t>(values[i]) & kExponent) + (1U << 23);
  }
  return carries >> 31 == 0;
}

}  // namespace

Step::Step(const Engine& engine, std::shared_ptr<Model> model, std::shared_ptr<Controls> controls,
           uint64_t ticket)
    : engine_(engine),
      model_(std::move(model)),
      controls_(std::move(controls)),
      ticket_(ticket),
      not_finite_(controls_->length_limits.size()) {
  require(model_->loaded(), "the model is not loaded");
  segments_.reserve(controls_->length_limits.size());
}

void Step::add(const moe_entry& description, std::shared_ptr<Sequence> sequence) {
  const Network& network = model_->network();
  const int count = description.token_count;
  require(sequence->uses(*model_->pools()), "a sequence belongs to another model");
  require(std::none_of(entries_.begin(), entries_.end(),
                       [&](const Entry& entry) { return entry.sequence == sequence; }),
          "a sequence appears twice in one step");
  require(description.tokens != nullptr && count >= 1 &&
              count <= network.limits().step_tokens - token_count_,
          "a step has an empty entry, or more tokens than it may hold");
  require(description.first_position >= 0 && description.first_position <= INT32_MAX / 2,
          "a position is out of range");
  require(description.logit_rows >= 0 && description.logit_rows <= count &&
              (description.logit_rows == 0 || description.logits != nullptr),
          "an entry asks for logits that it cannot have");

  Entry entry{std::move(sequence),
              description.first_position,
              {description.tokens, description.tokens + count},
              std::nullopt,
              description.logits,
              description.logit_rows,
              std::max(description.prompt_length, 0)};
  for (const int32_t token : entry.tokens) {
    require(token >= 0 && token < network.vocabulary_size(), "a token is outside the vocabulary");
  }
  if (description.sampling != nullptr) {
    entry.sampling.emplace(*description.sampling, network.vocabulary_size());
  }
  controls_->length_limits.at(entries_.size()) = description.length_limit;
  entries_.push_back(std::move(entry));
  token_count_ += count;
}

bool Step::may_run(int index) const {
  const Entry& entry = entries_[index];
  const int length = entry.first_position + static_cast<int>(entry.tokens.size());
  return !entry.tokens.empty() && length <= controls_->length_limits[index] && !engine_.stopping();
}

bool Step::wants(const Segment& segment) {
  Entry& entry = entries_[segment.entry];
  entry.dropped = entry.dropped || !may_run(segment.entry);
  return !entry.dropped;
}

void Step::fail(const Segment& segment, const std::exception_ptr& cause) {
  if (!wants(segment)) return;
  moe_message message;
  const moe_status status = explain(cause, message);
  fail(segment.entry, status, message.text);
}

// Returns false, and ends the entry, if its sequence has no checkpoint where it starts.
bool Step::go_to_start(int index) {
  Entry& entry = entries_[index];
  if (entry.first_position > entry.sequence->length()) {
    fail(index, MOE_BAD_ARGUMENT, "an entry starts past the end of its sequence");
    return false;
  }
  entry.sequence->cut_back(entry.first_position);
  if (entry.sequence->length() == entry.first_position) return true;
  entry.tokens.clear();
  controls_->repeat = false;
  engine_.events()->post({.ticket = ticket_,
                          .kind = MOE_EVENT_EVALUATED,
                          .entry = index,
                          .count = static_cast<uint64_t>(entry.sequence->length())});
  return false;
}

void Step::stage() {
  segments_.clear();
  for (int index = 0; index < static_cast<int>(entries_.size()); ++index) {
    if (!may_run(index)) continue;
    Entry& entry = entries_[index];
    entry.dropped = false;
    if (!go_to_start(index)) continue;
    moe_message message;
    const moe_status status =
        guarded(message, [&] { entry.sequence->begin(entry.tokens, entry.prompt_length); });
    if (status != MOE_OK) {
      fail(index, status, message.text);
      continue;
    }
    segments_.push_back({
        .sequence = entry.sequence.get(),
        .first_position = entry.first_position,
        .first_row = 0,
        .rows = static_cast<int>(entry.tokens.size()),
        .output_rows = std::max(entry.logit_rows, entry.sampling ? 1 : 0),
        .entry = index,
    });
  }
}

void Step::read_row(const Compute& compute, const Sampler& sampler, int row, const float* logits) {
  const Segment& segment = *std::partition_point(
      segments_.begin(), segments_.end(),
      [&](const Segment& earlier) { return earlier.first_row + earlier.rows <= row; });
  Entry& entry = entries_[segment.entry];
  const int offset = row - segment.first_row;
  const int vocabulary = model_->network().vocabulary_size();
  if (!all_finite(logits, vocabulary)) {
    not_finite_[segment.entry] = true;
    return;
  }
  if (entry.logit_rows > 0) {
    std::copy_n(logits, vocabulary, entry.logits + static_cast<size_t>(offset) * vocabulary);
  }
  if (entry.sampling && offset == segment.rows - 1) {
    entry.draw = sampler.draw(compute.kernels, logits, *entry.sampling, entry.sequence->tokens());
  }
}

// Returns false if it stopped early because nothing was wanted any more.
bool Step::read_outputs(const Compute& compute) {
  const std::span<const Sampler> samplers = model_->samplers();
  const int rows = segments_.back().first_row + segments_.back().rows;
  for (int first = 0; first < rows; first += Network::kLogitRows) {
    if (first > 0 && std::none_of(segments_.begin(), segments_.end(),
                                  [&](const Segment& segment) { return may_run(segment.entry); })) {
      return false;
    }
    const int count = std::min(Network::kLogitRows, rows - first);
    const Rows& logits = model_->network().logits(compute, first, count);
    const int lanes = std::min(count, static_cast<int>(samplers.size()));
    compute.pool.run(lanes, [&](int lane, int /*thread*/) {
      for (int row = lane; row < count; row += lanes) {
        read_row(compute, samplers[lane], first + row, logits[row]);
      }
    });
  }
  return true;
}

void Step::commit(int index) {
  Entry& entry = entries_[index];
  const int32_t token = entry.draw.chosen.token;
  if (not_finite_[index]) {
    fail(index, MOE_NOT_FINITE,
         "the logits are not finite: the weights are damaged, or the state overflowed "
         "(kv_dtype=\"bf16\" has more range than \"f16\")");
    return;
  }
  if (entry.sampling && token < 0) {
    fail(index, MOE_BAD_ARGUMENT, "logit_bias rules out every token");
    return;
  }
  entry.sequence->commit();
  entry.first_position = entry.sequence->length();
  entry.tokens.clear();
  entry.logit_rows = 0;
  if (entry.sampling) {
    const std::vector<int32_t>& stops = entry.sampling->stop_list;
    if (std::find(stops.begin(), stops.end(), token) == stops.end()) entry.tokens.push_back(token);
  }
  engine_.events()->post({.ticket = ticket_,
                          .kind = MOE_EVENT_EVALUATED,
                          .entry = index,
                          .count = static_cast<uint64_t>(entry.first_position),
                          .draw = entry.draw});
}

void Step::fail(int index, moe_status status, const std::string& message) {
  entries_[index].tokens.clear();
  engine_.events()->post({.ticket = ticket_,
                          .kind = MOE_EVENT_FAILED,
                          .entry = index,
                          .status = status,
                          .message = message});
}

bool Step::advance(const Compute& compute) {
  stage();
  if (!segments_.empty()) model_->network().forward(compute, segments_, *this);
  if (!segments_.empty() && read_outputs(compute)) {
    model_->count_step();
    for (const Segment& segment : segments_) commit(segment.entry);
  }
  for (int index = 0; controls_->repeat && index < static_cast<int>(entries_.size()); ++index) {
    if (may_run(index)) return true;
  }
  engine_.events()->post({.ticket = ticket_, .kind = MOE_EVENT_DONE});
  return false;
}

}  // namespace moe
