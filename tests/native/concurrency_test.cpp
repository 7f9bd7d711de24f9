// Several threads of a host at once. Whatever their timing, each check must hold.
#include <thread>

#include "story.h"

namespace moe::tests {
namespace {

void at_once(std::initializer_list<std::function<void()>> jobs) {
  std::vector<std::thread> threads;
  for (const auto& job : jobs) threads.emplace_back(job);
  for (std::thread& thread : threads) thread.join();
}

void cancel_prefill(Host& host, const ModelHandle& model, const Story& story) {
  const SequenceHandle sequence = Host::sequence(model);
  for (const int microseconds : {0, 300, 3000}) {
    const moe_entry entry = story.entry(sequence, 0, 50, 50);
    Submitted submitted = host.submit(model, {&entry, 1}, MOE_STEP_LONG);
    moe_step_weigh(submitted.step.get(), 0.5F);
    std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
    moe_step_limit(submitted.step.get(), 0, 0);
    const Outcome outcome = host.finish(std::move(submitted));
    check(outcome.length == (outcome.left ? 0 : 50), story.name + " commits all or nothing");
  }
  story.check_rest(host, model, sequence, 0, "after a cancelled prefill");
}

void cancel_decoding(Host& host, const ModelHandle& model, const Story& story) {
  const SequenceHandle sequence = Host::sequence(model);
  const moe_entry entry = story.entry(sequence, 0, kPrompt, kLength - 1);
  Submitted submitted = host.submit(model, {&entry, 1}, MOE_STEP_REPEAT);
  host.take_event(submitted.ticket, submitted.outcome);
  moe_step_limit(submitted.step.get(), 0, 0);
  moe_step_finish(submitted.step.get());
  const Outcome outcome = host.finish(std::move(submitted));
  story.check_rest(host, model, sequence, outcome.length, "after a cancelled reply");
}

// The image is read while its sequence goes on writing to the same pages.
void save_while_decoding(Host& host, const ModelHandle& model, const Story& story) {
  const SequenceHandle sequence = Host::sequence(model);
  const SequenceHandle restored = Host::sequence(model);
  const SequenceHandle fork = Host::sequence(model);
  const moe_entry entry = story.entry(sequence, 0, kPrompt, kLength - 1);
  Submitted submitted = host.submit(model, {&entry, 1}, MOE_STEP_REPEAT);
  host.take_event(submitted.ticket, submitted.outcome);
  Saved saved;
  const int length = host.save(sequence, kLength, saved).length;
  story.check_rest(host, model, fork, host.share(fork, sequence, kLength).length, "forked early");
  host.restore(restored, story.tokens, saved);
  story.check_rest(host, model, restored, length, "saved while running");
  check(story.goes_on_with(kPrompt, host.finish(std::move(submitted))),
        story.name + " is not disturbed by being saved");
}

void manage(Host& host, const ModelHandle& model, const Story& story) {
  for (int32_t key = 0; key < 5; ++key) {
    check(host.warm(model, {&key, 1}, key + 1).ok() && host.compact(model).ok(),
          story.name + " is warmed and compacted while it runs");
    moe_statistics statistics{};
    moe_model_statistics(model.get(), &statistics);
    uint64_t tokens[5];
    moe_model_expert_tokens(model.get(), tokens, 5);
    check(moe_model_used_state_bytes(model.get()) + statistics.resident_bytes < kMemoryBytes,
          story.name + " stays within its budget");
  }
}

void check_busy_engine(const Plan& plan, uint32_t seed) {
  Host host(3);
  ModelHandle model = loaded(host, plan, 2);
  const Story story(host, model, plan, seed);
  at_once({[&] { cancel_prefill(host, model, story); },
           [&] { cancel_decoding(host, model, story); },
           [&] { save_while_decoding(host, model, story); }, [&] { manage(host, model, story); },
           [&] {
             const ModelHandle second = loaded(host, plan, 1, MOE_IO_MMAP, MOE_CACHE_ARC);
             story.check_rest(host, second, Host::sequence(second), 0, "beside another model");
           }});
  model.reset();
  check(host.free_bytes() == kMemoryBytes, story.name + " gives all back after a busy time");
}

// With no lock of the host's, which would hide a race in the core.
void check_polling(const Plan& plan) {
  constexpr int kSteps = 10;
  Host host(2);
  const ModelHandle model = loaded(host, plan);
  const moe_sampling sampling = sampling_for(plan.vocabulary());
  std::atomic<int> done = 0;
  std::atomic<int> drawn = 0;
  const auto submit_and_poll = [&] {
    const int32_t token = 1;
    for (int step = 0; step < kSteps; ++step) {
      const SequenceHandle sequence = Host::sequence(model);
      const moe_entry entry = entry_for(sequence, 0, {&token, 1}, &sampling, 2);
      host.submit(model, {&entry, 1}, MOE_STEP_REPEAT);
    }
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
    while (done.load(std::memory_order_relaxed) < 3 * kSteps &&
           std::chrono::steady_clock::now() < deadline) {
      moe_event event{};
      if (moe_engine_poll(host.engine.get(), &event) == 0) {
        std::this_thread::sleep_for(kPollInterval);
      } else {
        (event.kind == MOE_EVENT_DONE ? done : drawn).fetch_add(1, std::memory_order_relaxed);
      }
    }
  };
  at_once({submit_and_poll, submit_and_poll, submit_and_poll});
  check(done == 3 * kSteps && drawn == 2 * done, "each event reaches one of the threads that poll");
}

// A sanitizer is the judge of most of this.
void check_closing(const Plan& plan, bool engine_too) {
  Host host(2);
  ModelHandle model = loaded(host, plan, 1);
  SequenceHandle sequence = Host::sequence(model);
  SequenceHandle idle = Host::sequence(model);
  const Tokens tokens = some_tokens(8, plan.vocabulary(), 2);
  const moe_sampling sampling = sampling_for(plan.vocabulary());
  const moe_entry entry = entry_for(sequence, 0, tokens, &sampling, 40);
  Submitted submitted = host.submit(model, {&entry, 1}, MOE_STEP_REPEAT);
  host.take_event(submitted.ticket, submitted.outcome);
  host.share(idle, sequence, 40);

  ModelHandle loading;
  host.describe(plan, loading);
  const moe_placement placement = Host::placement(loading, 0);
  moe_message error{};
  check(moe_model_load(loading.get(), &placement, host.new_ticket(), &error) == MOE_OK,
        "a load begins");
  at_once({[&] { loading.reset(); }, [&] { model.reset(); }, [&] { sequence.reset(); },
           [&] { idle.reset(); },
           [&] {
             if (engine_too) host.engine.reset();
           }});
  if (engine_too) return;
  check(host.finish(std::move(submitted)).length == 40, "a step outlives the handles it was given");
  check(host.free_bytes() == kMemoryBytes, "what is closed while it runs gives its memory back");
}

}  // namespace

void test_concurrency(uint32_t seed) {
  const Plan plan(seed);
  check_busy_engine(plan, seed);
  check_polling(plan);
  check_closing(plan, false);
  check_closing(plan, true);
}

}  // namespace moe::tests
