// Gated feed-forwards as jobs for the pool, for one dense block or for many Experts.
#pragma once

#include "layers/operations/products.h"

namespace moe {

// The tokens that go through one feed-forward. They own the slots from `tokens.first` on.
struct Route {
  const FeedForward* weights;
  Selection tokens;
  int first_hidden = 0;  // set by GatedProducts
};

// down(gating(gate x, up x)) for any number of routes, whatever their formats: two jobs for each
// run of routes whose tokens together would fit in a step.
class GatedProducts {
 public:
  explicit GatedProducts(const kernels::Gating& gating = {}) : gating_(gating) {}

  const kernels::Gating& gating() const { return gating_; }
  void take_scratch(Arena& arena, const Limits& limits, int width, int outputs, HiddenForms forms);
  void run(const Compute& compute, const Activations& input, std::span<Route> routes,
           const Rows& slot_outputs) const;

 private:
  void run_together(const Compute& compute, const Activations& input, std::span<const Route> routes,
                    const Rows& slot_outputs) const;
  void multiply_alternating(const Compute& compute, const Activations& input, const Route& route,
                            int row, float* gate, float* up) const;
  void gate_and_up(const Compute& compute, const Activations& input, const Route& route, int row,
                   int thread) const;

  kernels::Gating gating_;
  Activations hidden_;
  float* thread_scratch_ = nullptr;
  size_t floats_per_product_ = 0;
  int hidden_rows_ = 0;
  int width_ = 0;
  int outputs_ = 0;
};

}  // namespace moe
