// The projections into and out of the narrower space in which a mixture's Experts work.
#pragma once

#include "layers/operations/parts.h"
#include "layers/operations/products.h"

namespace moe {

class ExpertLatent {
 public:
  ExpertLatent(const moe_expert_latent& description, const Parts& parts)
      : limits_(parts.limits),
        down_(parts.weights.add_linear(description.down, description.size, limits_.hidden_size)),
        up_(parts.weights.add_linear(description.up, limits_.hidden_size, description.size)) {}

  int size() const { return down_.weight->rows; }
  bool wants_quantized_input() const { return moe::wants_quantized_input({down_}); }

  void take_scratch(Arena& arena) {
    values_ = Activations(arena, limits_.step_tokens, size());
    outputs_ = Rows(arena, limits_.step_tokens, limits_.hidden_size);
  }

  // Returns the Experts' input. Once they have all run, their weighted sum takes its place.
  const Activations& enter(const Compute& compute, int rows, const Activations& input) const {
    project(compute, input, {0, rows}, {{down_, values_.floats}});
    compute.pool.for_rows(rows, [&](int row) {
      compute.kernels.quantize(values_.floats[row], size(), values_.quantized(row));
    });
    return values_;
  }

  // Adds the projection of that sum to the output.
  void leave(const Compute& compute, int rows, const Rows& output) const {
    compute.pool.for_rows(rows, [&](int row) { ready_for(compute, up_, values_, row); });
    project(compute, values_, {0, rows}, {{up_, outputs_}});
    compute.pool.for_rows(rows, [&](int row) {
      compute.kernels.add_scaled(output[row], outputs_[row], 1, limits_.hidden_size);
    });
  }

 private:
  const Limits& limits_;
  Linear down_, up_;

  Activations values_;
  Rows outputs_;
};

}  // namespace moe
