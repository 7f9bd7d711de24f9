// A ragged batch: the one way in which tokens are evaluated, for prefill, decode and drafts alike.
//
// Each pass stages the entries that are within their limits, runs the network, and commits and
// reports those still wanted at the end. An entry that drew a token holds it for the next pass.
// A long step makes one pass, and gives the engine thread back after every block. Any step gives it
// back once it has staged its first pass, so that it takes its memory at once but waits its turn.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "engine/model.h"

namespace moe {

class Step final : private Supervisor {
 public:
  // What the host may change while the step runs. It is held apart, so that a handle to a
  // finished step keeps no memory alive.
  struct Controls {
    Controls(size_t entries, bool repeat) : length_limits(entries), repeat(repeat) {}

    std::vector<std::atomic<int>> length_limits;
    std::atomic<bool> repeat;
    std::atomic<float> weight{1};
  };

  Step(const Engine& engine, std::shared_ptr<Model> model, std::shared_ptr<Controls> controls,
       bool is_long, uint64_t ticket);

  void add(const moe_entry& description, std::shared_ptr<Sequence> sequence);
  // Runs one slice, and returns whether there is more.
  bool advance(const Compute& compute);

 private:
  // Of one row of logits.
  struct Outcome {
    Draw draw;
    bool finite = true;
  };

  struct Entry {
    std::shared_ptr<Sequence> sequence;
    int first_position;
    std::vector<int32_t> tokens;  // empty once the entry has ended
    std::optional<Sampling> sampling;
    float* logits;
    int logit_rows;
    int whole_length;
    Landmarks landmarks;
    int drafts;
    std::vector<Outcome> outcomes;
    moe_output output;
    std::vector<int32_t> targets{};
    std::vector<uint32_t> masks{};
    bool dropped = false;  // from this pass, though its limit may have risen again since
    bool holds_sequence = false;
  };

  bool wants(const Segment& segment) override;
  void fail(const Segment& segment, const std::exception_ptr& cause) override;

  bool may_run(int index) const;
  bool go_to_start(int index);
  void stage();
  bool run_pass(const Compute& compute);
  bool read_outputs(const Compute& compute);
  bool needs_logits(int first_row, int count) const;
  void read_row(const Compute& compute, const Sampler& sampler, int row, const float* logits);
  static int accepted(const Entry& entry);
  void take_back_drafts(const Compute& compute);
  void commit(const Segment& segment);
  void report(int index, moe_event_kind kind, const Draw& draw);
  static void let_go(Entry& entry);
  void end(int index);
  void leave(int index);
  void fail(int index, moe_status status, const std::string& message);

  const Engine& engine_;
  std::shared_ptr<Model> model_;
  std::shared_ptr<Controls> controls_;
  uint64_t ticket_;
  std::vector<Entry> entries_;
  Pass pass_;
  Pass replay_;
  std::chrono::steady_clock::time_point pass_start_;
  enum class Phase { kNew, kStaged, kPaused, kBetweenPasses };
  Phase phase_ = Phase::kNew;
  int token_count_ = 0;
};

}  // namespace moe
