// One run of a model's draft head, past the ends of some sequences that it leaves as they are.
// They share its passes, and so its weights are read once for all of them.
#pragma once

#include <deque>

#include "engine/model.h"

namespace moe {

class Drafting final : private Supervisor {
 public:
  Drafting(const Engine& engine, std::shared_ptr<Model> model, uint64_t ticket);

  void add(std::shared_ptr<Sequence> source, const moe_draft_request& request);
  // Reports each token as it is drawn.
  void run(const Compute& compute);

 private:
  struct Entry {
    std::shared_ptr<Sequence> source;
    moe_draft_request request;
    Sampling sampling;
    std::unique_ptr<Sequence> aside{};  // a copy of the source, while more drafts are wanted
    std::vector<int32_t> history{};
    std::vector<uint8_t> carried{};  // the head's alone, before and after a pass
    std::vector<uint8_t> next_carried{};
    bool is_done = false;

    int drawn() const { return static_cast<int>(history.size()) - request.length - 1; }
  };

  bool wants(const Segment& segment) override {
    return !entries_[segment.entry].is_done && !engine_.stopping();
  }
  void fail(const Segment& segment, const std::exception_ptr& cause) override;

  void start(Entry& entry) const;
  void stage(int index, Pass& pass);
  void run_pass(const Compute& compute, Pass& pass);
  // Returns whether another token is wanted.
  bool draw(const Compute& compute, int index, int row, float* logits);

  const Engine& engine_;
  std::shared_ptr<Model> model_;
  uint64_t ticket_;
  std::deque<Entry> entries_;
};

}  // namespace moe
