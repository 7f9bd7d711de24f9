// One run of a model's draft head, past the end of a sequence that it leaves as it is.
#pragma once

#include "engine/model.h"

namespace moe {

class Drafting final : private Supervisor {
 public:
  Drafting(const Engine& engine, std::shared_ptr<Model> model, std::shared_ptr<Sequence> source,
           const moe_draft_request& request, uint64_t ticket);

  // Reports each token as it is drawn.
  void run(const Compute& compute);

 private:
  bool wants(const Segment& /*segment*/) override { return !failure_ && !engine_.stopping(); }
  void fail(const Segment& /*segment*/, const std::exception_ptr& cause) override {
    failure_ = cause;
  }

  // Returns whether another token is wanted.
  bool draw(const Compute& compute, int row, float* logits);

  const Engine& engine_;
  std::shared_ptr<Model> model_;
  std::shared_ptr<Sequence> source_;
  moe_draft_request request_;
  Sampling sampling_;
  uint64_t ticket_;
  std::vector<int32_t> history_;
  std::exception_ptr failure_;
};

}  // namespace moe
