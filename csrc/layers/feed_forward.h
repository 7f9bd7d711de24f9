// A dense feed-forward: the one route that every token takes.
#pragma once

#include "layers/products.h"
#include "weights/weight_set.h"

namespace moe {

class DenseFeedForward final : public Block {
 public:
  DenseFeedForward(const moe_feed_forward& description, const Limits& limits, WeightSet& weights)
      : limits_(limits), weights_(weights.add_feed_forward(description, limits.hidden_size)) {}

  void take_scratch(Arena& arena) override {
    HiddenForms forms;
    forms.add(moe::wants_quantized_input({weights_.down}));
    products_.take_scratch(arena, limits_, weights_.gate.weight->rows, forms);
  }
  bool wants_quantized_input() const override {
    return moe::wants_quantized_input({weights_.gate, weights_.up});
  }
  bool keeps_state() const override { return false; }

  void run(const Compute& compute, const Batch& batch, const Activations& input,
           const Rows& output) override {
    Route route{&weights_, {0, batch.rows()}};
    products_.run(compute, input, {&route, 1}, output);
  }

 private:
  const Limits& limits_;
  FeedForward weights_;
  GatedProducts products_;
};

}  // namespace moe
