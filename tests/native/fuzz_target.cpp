// Builds the model that an input describes and, if the core accepts it, uses it. The input is a
// seed of four bytes, and edits to the plan, to the calls, and to an image that is restored.
//
// Any call may fail with a status. None may crash, hang, or take memory beyond the budget.
#include <algorithm>

#include "check.h"
#include "host.h"

namespace moe::tests {
namespace {

constexpr int kStepTokens = 32;

class Calls {
 public:
  Calls(Host& host, const ModelHandle& model, int vocabulary, const Choices& choices)
      : host_(host), model_(model), vocabulary_(vocabulary), choose_(choices) {}

  // Returns whether every call succeeded.
  bool run(bool has_draft_head) {
    if (!note(host_.load(model_, placement()))) return false;
    const int32_t keys[] = {choose_.number(0), choose_.number(3)};
    note(host_.warm(model_, keys, choose_.number(1U)));

    SequenceHandle sequence = Host::sequence(model_);
    // A full step reaches the end of every buffer.
    const int count = choose_.count(choose_.random() % 4 == 0 ? kStepTokens : 5, 80);
    step(sequence, std::max(count, 0), 0, MOE_STEP_LONG);
    if (has_draft_head) draft(sequence);
    step(sequence, 3, 2, MOE_STEP_ONCE);

    SequenceHandle fork = Host::sequence(model_);
    note(host_.share(fork, sequence, choose_.number(length_)));
    sequence = restored(fork);
    note(host_.compact(model_));
    step(sequence, 1, 0, MOE_STEP_REPEAT);
    return all_ok_;
  }

 private:
  bool note(const Outcome& outcome) {
    all_ok_ = all_ok_ && outcome.ok();
    return outcome.ok();
  }

  moe_placement placement() {
    moe_placement placement = Host::placement(model_, choose_.below(3));
    placement.host_bytes = choose_.number(uint64_t{0});
    placement.step_tokens = choose_.number(kStepTokens);
    placement.io = static_cast<moe_io>(choose_.kind(MOE_IO_BUFFERED, 4));
    placement.least_cache_bytes = choose_.number(placement.least_cache_bytes);
    placement.most_cache_bytes = choose_.number(placement.most_cache_bytes);
    placement.cache_policy = choose_.flag() ? MOE_CACHE_ARC : MOE_CACHE_FREQUENCY;
    return placement;
  }

  moe_sampling sampling() {
    bias_ = {choose_.number(0), choose_.real(-1)};
    stop_ = choose_.number(-1);
    return {choose_.real(static_cast<float>(choose_.random() % 2)),
            choose_.one_of({0, 5}),
            choose_.real(0.9F),
            choose_.real(0.01F),
            choose_.real(1.1F),
            choose_.real(0.1F),
            choose_.real(0.1F),
            choose_.number(2),
            7,
            choose_.number(vocabulary_),
            choose_.one_of({-1, 2}),
            &bias_,
            choose_.count(1, 1),
            &stop_,
            choose_.count(1, 1)};
  }

  void step(const SequenceHandle& sequence, int count, int drafts, moe_step_kind kind) {
    Tokens tokens = some_tokens(count, vocabulary_, choose_.random());
    if (count > 0) tokens.back() = choose_.number(tokens.back());
    const moe_sampling settings = sampling();
    moe_entry entry = entry_for(sequence, choose_.number(length_), tokens, &settings,
                                choose_.count(length_ + count + 1, 100));
    std::vector<float> logits(static_cast<size_t>(count) * vocabulary_);
    entry.logits = logits.data();
    const Tokens targets(count, choose_.number(1));
    if (choose_.kind(0, 2) == 1) {
      entry.output = MOE_OUTPUT_LOGPROB;
      entry.targets = targets.data();
      entry.sampling = nullptr;
    }
    entry.logit_rows = choose_.number(drafts > 0 ? 0 : count);
    entry.whole_length = choose_.number(length_ + count);
    entry.prompt_length = choose_.number(count);
    entry.marks[0] = choose_.number(2);
    entry.draft_count = choose_.number(drafts);
    const std::vector<uint32_t> masks((count + 1) * (vocabulary_ / 32 + 1), choose_.number(~0U));
    if (choose_.flag()) entry.masks = masks.data();
    const Outcome outcome =
        host_.run(model_, entry, static_cast<moe_step_kind>(choose_.kind(kind, 3)));
    note(outcome);
    for (const int32_t token : outcome.tokens) check(token < vocabulary_, "a draw is a token");
    if (outcome.length >= 0) length_ = outcome.length;
  }

  void draft(const SequenceHandle& sequence) {
    std::vector<float> logits(static_cast<size_t>(MOE_MAX_DRAFT_TOKENS) * vocabulary_);
    note(host_.draft(model_, sequence,
                     {nullptr, choose_.number(length_), choose_.number(1), choose_.number(2),
                      choose_.real(0), sampling(), logits.data()},
                     2));
  }

  SequenceHandle restored(const SequenceHandle& source) {
    SequenceHandle sequence = Host::sequence(model_);
    Saved saved;
    if (!note(host_.save(source, choose_.number(length_), saved))) return sequence;
    saved.outline.resize(std::max(choose_.count(static_cast<int>(saved.outline.size()), 20), 0));
    for (int32_t& value : saved.outline) value = choose_.number(value);
    if (const Edit* edit = choose_.next()) {
      std::fill(saved.bytes.begin(), saved.bytes.end(), static_cast<uint8_t>(edit->value));
    }
    Tokens tokens(std::max(choose_.count(length_), 0), choose_.number(1));
    const Outcome outcome = host_.restore(sequence, tokens, saved);
    if (note(outcome)) length_ = outcome.length;
    return sequence;
  }

  Host& host_;
  const ModelHandle& model_;
  int vocabulary_;
  Choices choose_;
  int length_ = 0;
  moe_bias bias_{};
  int32_t stop_ = 0;
  bool all_ok_ = true;
};

}  // namespace

Fate try_input(std::span<const uint8_t> input) {
  uint32_t seed = 0;
  const size_t seed_bytes = std::min(input.size(), sizeof seed);
  std::copy_n(input.begin(), seed_bytes, reinterpret_cast<uint8_t*>(&seed));
  std::vector<Edit> edits((input.size() - seed_bytes) / sizeof(Edit));
  std::copy_n(input.subspan(seed_bytes).begin(), edits.size() * sizeof(Edit),
              reinterpret_cast<uint8_t*>(edits.data()));

  const Plan plan(seed, edits);
  Host host(seed % 8 == 0 ? 2 : 1);
  ModelHandle model;
  if (!host.describe(plan, model).ok()) return Fate::kRefused;
  const bool all_ok =
      Calls(host, model, plan.vocabulary(), {seed, kCalls, edits}).run(plan.has_draft_head());
  model.reset();
  check(host.free_bytes() == kMemoryBytes, "a model gives all its memory back");
  return all_ok ? Fate::kRan : Fate::kFailed;
}

}  // namespace moe::tests
