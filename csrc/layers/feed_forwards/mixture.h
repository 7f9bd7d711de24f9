// A router, its Experts, and perhaps a shared one that every token uses.
//
// Tokens are grouped by Expert, so each Expert is fetched and decoded once for all of its tokens.
// Every (token, Expert) pair writes a slot of its own, and a token's slots are summed in routing
// order: neither the grouping nor the order in which Experts arrive can change a result.
#pragma once

#include <functional>
#include <optional>

#include "layers/feed_forwards/expert_latent.h"
#include "layers/feed_forwards/feed_forward.h"
#include "layers/feed_forwards/gated_products.h"
#include "layers/operations/router.h"

namespace moe {

class Mixture final : public Block {
 public:
  Mixture(const moe_mixture& description, const Parts& parts);

  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  bool keeps_state() const override { return false; }
  void run(const Compute& compute, const Batch& batch, const Activations& input,
           const Rows& output) override;

  // For a router with an input of its own: `run` then leaves the routing to this call before it.
  void route(const Compute& compute, const Batch& batch, const Activations& input) const {
    router_.route(compute, batch, input, choices_);
  }
  // Routes an earlier layer's residual, and has the store prefetch the Experts that were chosen.
  void prefetch(const Compute& compute, const Batch& batch, const Activations& input) const;
  bool router_wants_quantized_input() const { return router_.wants_quantized_input(); }

  // The first Expert whose output for that row was not finite, or -1.
  int culprit(const Compute& compute, int row) const;

  // The rest is for a device that routes, and runs the shared Expert and some of the others.
  const ExpertLayer& layer() const { return layer_; }
  const Router& router() const { return router_; }
  bool has_latent() const { return latent_.has_value(); }
  const kernels::Gating& gating() const { return products_.gating(); }
  const std::optional<DenseFeedForward>& shared() const { return shared_; }
  const Linear& shared_gate() const { return shared_gate_; }
  // The Experts that pass this test, for a batch of that many rows, are not prefetched.
  void leave_out(std::function<bool(int key, int rows)> is_held) { is_held_ = std::move(is_held); }
  // Counts the device's choices, whose `slot` is not 0 if it has run them. Returns the number of
  // Experts that it has run.
  int adopt(int rows, const Choice* choices);
  // Sums the others. Each is first offered to `takes`, with the number of its tokens.
  using Takes = FunctionRef<bool(const Expert& expert, int tokens)>;
  void run_rest(const Compute& compute, const Batch& batch, const Activations& input, Takes takes,
                const Rows& output) {
    run_demands(compute, batch, input, takes, false, output);
  }

 private:
  void run_demands(const Compute& compute, const Batch& batch, const Activations& input,
                   Takes takes, bool with_shared, const Rows& output);
  void run_shared(const Compute& compute, const Batch& batch, const Activations& input,
                  const Rows& output);
  void group_by_expert(int rows);
  void fail_users(const Batch& batch, int expert, const std::exception_ptr& cause) const;

  const Limits& limits_;
  int expert_count_;
  int top_k_;
  Router router_;
  bool is_routed_apart_;
  std::optional<ExpertLatent> latent_;
  int expert_size_;  // of an Expert's input and output
  Experts& experts_;
  ExpertLayer layer_;
  std::optional<DenseFeedForward> shared_;
  Linear shared_gate_;
  std::function<bool(int key, int rows)> is_held_;

  Rows shared_gates_;
  Choice* choices_ = nullptr;        // top_k_ for each row
  Selection* selections_ = nullptr;  // for each Expert
  int32_t* slot_rows_ = nullptr;
  std::span<Demand> demands_;
  bool* is_elsewhere_ = nullptr;  // for each Expert
  float* votes_ = nullptr;        // for each Expert
  int* prefetch_keys_ = nullptr;
  Route* routes_ = nullptr;
  Rows slot_outputs_;
  GatedProducts products_;
};

}  // namespace moe
