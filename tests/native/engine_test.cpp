// The whole engine, through its ABI, on every kind of block.
#include <numeric>

#include "story.h"

namespace moe::tests {
namespace {

void check_pieces_and_company(Host& host, const ModelHandle& model, const Story& story) {
  const SequenceHandle sequence = Host::sequence(model);
  const SequenceHandle other = Host::sequence(model);
  host.run(model, story.entry(sequence, 0, 33, 33), MOE_STEP_LONG);
  const moe_entry entries[] = {story.entry(sequence, 33, kPrompt, kLength),
                               entry_for(other, 0, {&story.tokens[5], 3}, &story.sampling, 9)};
  const Outcome outcome = host.finish(host.submit(model, entries, MOE_STEP_REPEAT));
  check(outcome.length == kLength && story.goes_on_with(kPrompt, outcome),
        story.name + " replies alike in pieces and in company");
}

void check_forks_and_images(Host& host, const ModelHandle& model, const Story& story) {
  constexpr int kMark = 45;
  constexpr int kEnd = 70;
  SequenceHandle sequence = Host::sequence(model);
  moe_entry entry = story.entry(sequence, 0, kPrompt, kEnd);
  entry.marks[0] = kMark;
  host.run(model, entry);

  const SequenceHandle fork = Host::sequence(model);
  check(host.share(fork, sequence, kEnd).length == kEnd, story.name + " forks at its end");
  Saved saved;
  check(host.save(sequence, kEnd, saved).length == kEnd, story.name + " is saved at its end");
  // This writes other tokens to pages that the fork shares.
  const int32_t stranger = story.other_than(story.tokens[kMark]);
  check(host.run(model, entry_for(sequence, kMark, {&stranger, 1}, nullptr, kLength)).length ==
            kMark + 1,
        story.name + " rewinds to a mark");
  story.check_rest(host, model, sequence, kMark, "after rewinding");
  sequence = Host::sequence(model);
  check(host.compact(model).ok(), story.name + " is compacted");
  story.check_rest(host, model, fork, kEnd, "in a fork");
  const Tokens strangers(kEnd, story.sampling.token_limit);
  check(host.restore(sequence, strangers, saved).status == MOE_BAD_ARGUMENT,
        story.name + " refuses an image of tokens that it does not have");
  check(host.restore(sequence, story.tokens, saved).length == kEnd, story.name + " is restored");
  story.check_rest(host, model, sequence, kEnd, "from an image");
}

void check_drafts(Host& host, const ModelHandle& model, const Story& story, bool has_head) {
  const SequenceHandle sequence = Host::sequence(model);
  host.run(model, story.entry(sequence, 0, kPrompt, kPrompt));
  const Outcome drafted =
      host.draft(model, sequence,
                 {nullptr, kPrompt, story.tokens[kPrompt], 3, 0, story.sampling, nullptr}, 12);
  check(has_head ? drafted.status == MOE_OK && drafted.tokens.size() == 3
                 : drafted.status == MOE_BAD_ARGUMENT,
        story.name + " drafts if it has a head " + drafted.message);

  Tokens tokens(&story.tokens[kPrompt], &story.tokens[kPrompt + 8]);
  tokens[6] = story.other_than(tokens[6]);
  moe_entry entry = entry_for(sequence, kPrompt, tokens, &story.sampling, kLength);
  entry.draft_count = 7;
  const Outcome outcome = host.run(model, entry, MOE_STEP_ONCE);
  check(outcome.length == kPrompt + 6 && story.goes_on_with(kPrompt + 1, outcome),
        story.name + " keeps the drafts that are right " + outcome.message);
  story.check_rest(host, model, sequence, kPrompt + 6, "after a wrong draft");
}

// Past a span of attention, and a checkpoint that is kept for good.
void check_long_prompt(Host& host, const ModelHandle& model, const Story& story) {
  const Tokens tokens = some_tokens(300, story.sampling.token_limit, 1);
  const SequenceHandle sequence = Host::sequence(model);
  const Outcome whole =
      host.run(model, entry_for(sequence, 0, tokens, &story.sampling, 300), MOE_STEP_LONG);
  const Outcome last =
      host.run(model, entry_for(sequence, 299, {&tokens.back(), 1}, &story.sampling, 300));
  check(whole.tokens.size() == 1 && whole.tokens == last.tokens && whole.logprobs == last.logprobs,
        story.name + " decodes the end of a long prompt alike");
}

void check_streaming(const Plan& plan, const Story& story, uint32_t seed) {
  constexpr moe_io kModes[] = {MOE_IO_BUFFERED, MOE_IO_MMAP, MOE_IO_DIRECT, MOE_IO_AUTO};
  Host host(3, seed % 2 == 0 ? "scalar" : nullptr);
  ModelHandle model = loaded(host, plan, 1, kModes[seed % 4],
                             seed / 2 % 2 == 0 ? MOE_CACHE_FREQUENCY : MOE_CACHE_ARC);
  int32_t keys[5];
  std::iota(std::begin(keys), std::end(keys), 0);
  check(host.warm(model, keys, 1).ok(), story.name + " is warmed");
  story.check_rest(host, model, Host::sequence(model), 0, "from a tight cache");
  moe_statistics statistics{};
  moe_model_statistics(model.get(), &statistics);
  // Generated routers often repeat their choice, and the few Experts of one mixture may then fit.
  // With an odd seed, the first layer is dense.
  check(statistics.expert_misses > 5 || seed % 2 == 1,
        story.name + " reads Experts again and again");
  model.reset();
  check(host.free_bytes() == kMemoryBytes, story.name + " gives a cache's memory back");
}

}  // namespace

void test_engine(uint32_t seed) {
  const Plan plan(seed);
  Host host(1 + static_cast<int>(seed % 2));
  ModelHandle model = loaded(host, plan);
  const Story story(host, model, plan, seed);
  check_pieces_and_company(host, model, story);
  check_forks_and_images(host, model, story);
  check_drafts(host, model, story, plan.has_draft_head());
  check_long_prompt(host, model, story);
  check_streaming(plan, story, seed);
  model.reset();
  check(host.free_bytes() == kMemoryBytes, story.name + " gives all its memory back");
}

}  // namespace moe::tests
