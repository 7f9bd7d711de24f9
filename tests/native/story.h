// A prompt and the reply that one plain step draws for it. However else a sequence gets there, it
// must draw the same tokens, with the same bits in their log-probabilities.
#pragma once

#include "check.h"
#include "host.h"

namespace moe::tests {

// Between them they cross a page, a checkpoint and the length of a window.
inline constexpr int kPrompt = 60;
inline constexpr int kLength = 76;

inline ModelHandle loaded(Host& host, const Plan& plan, int cached_experts = 0,
                          moe_io io = MOE_IO_BUFFERED,
                          moe_cache_policy policy = MOE_CACHE_FREQUENCY) {
  ModelHandle model;
  Outcome outcome = host.describe(plan, model);
  if (outcome.ok()) {
    moe_placement placement = Host::placement(model, cached_experts);
    placement.io = io;
    placement.cache_policy = policy;
    outcome = host.load(model, placement);
  }
  if (!outcome.ok()) throw std::runtime_error("a sound plan was refused: " + outcome.message);
  return model;
}

struct Story {
  Story(Host& host, const ModelHandle& model, const Plan& plan, uint32_t seed)
      : name("plan " + std::to_string(seed)),
        sampling(sampling_for(plan.vocabulary())),
        tokens(some_tokens(kPrompt, plan.vocabulary(), seed)) {
    const Outcome reply = host.run(model, entry(Host::sequence(model), 0, kPrompt, kLength));
    if (reply.length != kLength) throw std::runtime_error(name + " failed: " + reply.message);
    tokens.insert(tokens.end(), reply.tokens.begin(), reply.tokens.end());
    logprobs = reply.logprobs;
  }

  // Runs the tokens from `first` to `end`, and draws from there if the prompt is over.
  moe_entry entry(const SequenceHandle& sequence, int first, int end, int length_limit) const {
    return entry_for(sequence, first, std::span(tokens).subspan(first, end - first),
                     end >= kPrompt ? &sampling : nullptr, length_limit);
  }

  int32_t other_than(int32_t token) const { return (token + 1) % sampling.token_limit; }

  // Whether these are the draws that follow the first `length` tokens.
  bool goes_on_with(int length, const Outcome& outcome) const {
    return outcome.ok() && length + outcome.tokens.size() <= tokens.size() &&
           std::equal(outcome.tokens.begin(), outcome.tokens.end(), tokens.begin() + length) &&
           std::equal(outcome.logprobs.begin(), outcome.logprobs.end(),
                      logprobs.begin() + (length - kPrompt));
  }

  // Takes a sequence that holds `length` of the tokens to the end.
  void check_rest(Host& host, const ModelHandle& model, const SequenceHandle& sequence, int length,
                  const std::string& how) const {
    const int end = std::max(length + 1, kPrompt);
    const Outcome outcome = host.run(model, entry(sequence, length, end, kLength));
    check(outcome.length == kLength && goes_on_with(end, outcome),
          name + " replies alike " + how + " " + outcome.message);
  }

  std::string name;
  moe_sampling sampling;
  Tokens tokens;  // one more than kLength
  std::vector<float> logprobs;
};

}  // namespace moe::tests
