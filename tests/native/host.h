// Drives the core through its C ABI, as Python does. Any number of threads may share a Host.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "plan.h"

namespace moe::tests {

template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { Release(handle); }
};
using EngineHandle = std::unique_ptr<moe_engine, Releaser<moe_engine_release>>;
using ModelHandle = std::unique_ptr<moe_model, Releaser<moe_model_release>>;
using SequenceHandle = std::unique_ptr<moe_sequence, Releaser<moe_sequence_release>>;
using ImageHandle = std::unique_ptr<moe_image, Releaser<moe_image_release>>;
using StepHandle = std::unique_ptr<moe_step, Releaser<moe_step_release>>;

inline constexpr uint64_t kMemoryBytes = 64 << 20;
inline constexpr std::chrono::microseconds kPollInterval(50);

using Tokens = std::vector<int32_t>;

// What a call returned, and what its ticket has reported.
struct Outcome {
  moe_status status = MOE_OK;
  std::string message;
  Tokens tokens;                // drawn, or drafted
  std::vector<float> logprobs;  // of those
  int length = -1;              // of the sequence, as last reported
  bool left = false;

  bool ok() const { return status == MOE_OK; }
};

struct Submitted {
  uint64_t ticket;
  StepHandle step;  // null if it was refused
  Outcome outcome;
};

struct Saved {
  std::vector<int32_t> outline;
  std::vector<uint8_t> bytes;
};

moe_sampling sampling_for(int vocabulary);
// Draws until the sequence holds `length_limit` tokens.
moe_entry entry_for(const SequenceHandle& sequence, int first_position,
                    std::span<const int32_t> tokens, const moe_sampling* sampling,
                    int length_limit);
Tokens some_tokens(int count, int vocabulary, uint32_t seed);

class Host {
 public:
  // A null `isa` is the fastest.
  explicit Host(int threads, const char* isa = nullptr);

  // Posts the work of a new ticket, and waits for its end.
  Outcome call(const std::function<moe_status(uint64_t ticket, moe_message* error)>& post);
  // Returns false once the ticket is done.
  bool take_event(uint64_t ticket, Outcome& outcome);
  uint64_t new_ticket() { return ++tickets_; }

  Outcome describe(const Plan& plan, ModelHandle& model) const;
  // With no `cached_experts`, all are read at load. A cache may borrow as much again.
  static moe_placement placement(const ModelHandle& model, int cached_experts);
  Outcome load(const ModelHandle& model, const moe_placement& placement);
  static SequenceHandle sequence(const ModelHandle& model);

  Submitted submit(const ModelHandle& model, std::span<const moe_entry> entries,
                   moe_step_kind kind);
  Outcome finish(Submitted submitted);
  Outcome run(const ModelHandle& model, const moe_entry& entry,
              moe_step_kind kind = MOE_STEP_REPEAT) {
    return finish(submit(model, {&entry, 1}, kind));
  }
  Outcome draft(const ModelHandle& model, const SequenceHandle& sequence,
                const moe_draft_request& request, int copies);
  Outcome share(const SequenceHandle& sequence, const SequenceHandle& source, int length);
  Outcome save(const SequenceHandle& sequence, int length, Saved& saved);
  Outcome restore(const SequenceHandle& sequence, const Tokens& tokens, const Saved& saved);
  Outcome warm(const ModelHandle& model, std::span<const int32_t> keys, uint32_t request);
  Outcome compact(const ModelHandle& model);
  // What the budget has once all that was released has been freed.
  uint64_t free_bytes();

  EngineHandle engine;

 private:
  moe_event next_event(uint64_t ticket);

  std::atomic<uint64_t> tickets_ = 0;
  std::mutex mutex_;
  std::map<uint64_t, std::deque<moe_event>> events_;
};

}  // namespace moe::tests
