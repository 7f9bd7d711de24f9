#include "host.h"

#include <thread>

#include "check.h"
#include "support/error.h"

namespace moe::tests {
namespace {

// Every failure must say why.
Outcome outcome_of(moe_status status, const moe_message& error) {
  Outcome outcome;
  outcome.status = status;
  if (status != MOE_OK) {
    outcome.message = error.text;
    check(!outcome.message.empty(), "a failure has a message");
    check(status != MOE_BACKEND_FAILED, "no check is left to the library: " + outcome.message);
  }
  return outcome;
}

}  // namespace

moe_sampling sampling_for(int vocabulary) {
  return {1, 20, 0.9F, 0, 1.1F, 0.1F, 0.1F, 0, 7, vocabulary, 3, nullptr, 0, nullptr, 0};
}

moe_entry entry_for(const SequenceHandle& sequence, int first_position,
                    std::span<const int32_t> tokens, const moe_sampling* sampling,
                    int length_limit) {
  moe_entry entry{};
  entry.sequence = sequence.get();
  entry.first_position = first_position;
  entry.tokens = tokens.data();
  entry.token_count = static_cast<int32_t>(tokens.size());
  entry.length_limit = length_limit;
  entry.sampling = sampling;
  return entry;
}

Tokens some_tokens(int count, int vocabulary, uint32_t seed) {
  Choices choices(seed, kCalls);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = choices.below(vocabulary);
  return tokens;
}

Host::Host(int threads, const char* isa) {
  const moe_engine_options options{threads, isa, kMemoryBytes, -1};
  moe_engine* created = nullptr;
  moe_message error{};
  require(moe_engine_create(&options, &created, &error) == MOE_OK, error.text);
  engine.reset(created);
}

moe_event Host::next_event(uint64_t ticket) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  for (;; std::this_thread::sleep_for(kPollInterval)) {
    require(std::chrono::steady_clock::now() < deadline, "a ticket never ended");
    const std::lock_guard lock(mutex_);
    moe_event event{};
    while (moe_engine_poll(engine.get(), &event) != 0) events_[event.ticket].push_back(event);
    std::deque<moe_event>& own = events_[ticket];
    if (own.empty()) continue;
    event = own.front();
    own.pop_front();
    if (event.kind == MOE_EVENT_DONE) events_.erase(ticket);
    return event;
  }
}

bool Host::take_event(uint64_t ticket, Outcome& outcome) {
  const moe_event event = next_event(ticket);
  if (event.kind == MOE_EVENT_FAILED) {
    outcome.status = event.status;
    outcome.message = outcome_of(event.status, event.message).message;
  }
  if (event.entry > 0) return true;  // the others are only company for the first
  if (event.kind == MOE_EVENT_EVALUATED || event.kind == MOE_EVENT_LEFT) {
    outcome.length = static_cast<int>(event.count);
    outcome.left = event.kind == MOE_EVENT_LEFT;
  }
  if ((event.kind == MOE_EVENT_EVALUATED || event.kind == MOE_EVENT_DRAFTED) &&
      event.chosen.token >= 0) {
    outcome.tokens.push_back(event.chosen.token);
    outcome.logprobs.push_back(event.chosen.logprob);
  }
  return event.kind != MOE_EVENT_DONE;
}

Outcome Host::call(const std::function<moe_status(uint64_t, moe_message*)>& post) {
  const uint64_t ticket = new_ticket();
  moe_message error{};
  Outcome outcome = outcome_of(post(ticket, &error), error);
  for (bool more = outcome.ok(); more;) more = take_event(ticket, outcome);
  return outcome;
}

Outcome Host::describe(const Plan& plan, ModelHandle& model) const {
  moe_message error{};
  moe_model* created = nullptr;
  moe_status status = moe_model_create(engine.get(), &plan.options, &created, &error);
  model.reset(created);
  for (const moe_layer& layer : plan.layers) {
    if (status == MOE_OK) status = moe_model_add_layer(created, &layer, &error);
  }
  moe_footprint footprint{};
  if (status == MOE_OK) status = moe_model_measure(created, &footprint, &error);
  return outcome_of(status, error);
}

moe_placement Host::placement(const ModelHandle& model, int cached_experts) {
  moe_message error{};
  moe_footprint footprint{};
  moe_model_measure(model.get(), &footprint, &error);
  moe_placement placement{};
  placement.step_tokens = 300;
  placement.io = MOE_IO_BUFFERED;
  placement.least_cache_bytes = cached_experts * footprint.least_cache_bytes;
  placement.most_cache_bytes = 2 * placement.least_cache_bytes;
  return placement;
}

Outcome Host::load(const ModelHandle& model, const moe_placement& placement) {
  return call([&](uint64_t ticket, moe_message* error) {
    return moe_model_load(model.get(), &placement, ticket, error);
  });
}

SequenceHandle Host::sequence(const ModelHandle& model) {
  moe_message error{};
  moe_sequence* created = nullptr;
  require(moe_sequence_create(model.get(), &created, &error) == MOE_OK, error.text);
  return SequenceHandle(created);
}

Submitted Host::submit(const ModelHandle& model, std::span<const moe_entry> entries,
                       moe_step_kind kind) {
  const uint64_t ticket = new_ticket();
  moe_message error{};
  moe_step* step = nullptr;
  const moe_status status = moe_step_submit(
      model.get(), entries.data(), static_cast<int>(entries.size()), kind, ticket, &step, &error);
  return {ticket, StepHandle(step), outcome_of(status, error)};
}

Outcome Host::finish(Submitted submitted) {
  while (submitted.step && take_event(submitted.ticket, submitted.outcome)) {
  }
  return submitted.outcome;
}

Outcome Host::draft(const ModelHandle& model, const SequenceHandle& sequence,
                    const moe_draft_request& request, int copies) {
  std::vector requests(copies, request);
  for (moe_draft_request& each : requests) each.sequence = sequence.get();
  return call([&](uint64_t ticket, moe_message* error) {
    return moe_model_draft(model.get(), requests.data(), copies, ticket, error);
  });
}

Outcome Host::share(const SequenceHandle& sequence, const SequenceHandle& source, int length) {
  return call([&](uint64_t ticket, moe_message* error) {
    return moe_sequence_share(sequence.get(), source.get(), length, ticket, error);
  });
}

Outcome Host::save(const SequenceHandle& sequence, int length, Saved& saved) {
  moe_image* taken = nullptr;
  Outcome outcome = call([&](uint64_t ticket, moe_message* error) {
    return moe_image_take(sequence.get(), length, ticket, &taken, error);
  });
  const ImageHandle image(taken);
  if (!outcome.ok()) return outcome;
  const int32_t* outline = nullptr;
  uint64_t bytes = 0;
  const int count = moe_image_describe(taken, &outline, &bytes);
  saved = {{outline, outline + count}, std::vector<uint8_t>(bytes)};
  // In pieces that do not end where pages do.
  constexpr uint64_t kPieceBytes = 10007;
  moe_message error{};
  for (uint64_t done = 0; done < bytes; done += kPieceBytes) {
    const uint64_t piece = std::min(kPieceBytes, bytes - done);
    require(moe_image_read(taken, done, &saved.bytes[done], piece, &error) == MOE_OK, error.text);
  }
  return outcome;
}

Outcome Host::restore(const SequenceHandle& sequence, const Tokens& tokens, const Saved& saved) {
  moe_image* given = nullptr;
  Outcome outcome = call([&](uint64_t ticket, moe_message* error) {
    return moe_image_give(sequence.get(), tokens.data(), static_cast<int>(tokens.size()),
                          saved.outline.data(), static_cast<int>(saved.outline.size()), ticket,
                          &given, error);
  });
  const ImageHandle image(given);
  if (!outcome.ok()) return outcome;
  moe_message error{};
  const moe_status status =
      moe_image_write(given, 0, saved.bytes.data(), saved.bytes.size(), &error);
  return status == MOE_OK ? outcome : outcome_of(status, error);
}

Outcome Host::warm(const ModelHandle& model, std::span<const int32_t> keys, uint32_t request) {
  return call([&](uint64_t ticket, moe_message* error) {
    return moe_model_warm(model.get(), keys.data(), static_cast<int>(keys.size()), request, ticket,
                          error);
  });
}

Outcome Host::compact(const ModelHandle& model) {
  return call([&](uint64_t ticket, moe_message* error) {
    return moe_model_compact(model.get(), ticket, error);
  });
}

uint64_t Host::free_bytes() {
  call([&](uint64_t ticket, moe_message* error) {
    return moe_engine_flush(engine.get(), ticket, error);
  });
  return moe_engine_free_bytes(engine.get());
}

}  // namespace moe::tests
