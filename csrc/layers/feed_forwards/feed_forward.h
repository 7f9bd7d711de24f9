// A dense feed-forward: the one route that every token takes.
#pragma once

#include "layers/feed_forwards/gated_products.h"
#include "layers/operations/parts.h"

namespace moe {

inline kernels::Gating gating_of(const moe_feed_forward& description) {
  const moe_activation& activation = description.activation;
  kernels::Gating gating{activation.limit, activation.sharpness, activation.up_offset};
  const std::string function = text_of(activation.function);
  if (function == "gelu_tanh") {
    gating.function = kernels::Gating::kGeluTanh;
  } else if (function == "relu2") {
    gating.function = kernels::Gating::kRelu2;
  } else {
    require(function == "silu", "an activation is silu, gelu_tanh or relu2");
  }
  return gating;
}

class DenseFeedForward final : public Block {
 public:
  DenseFeedForward(const moe_feed_forward& description, const Parts& parts)
      : limits_(parts.limits),
        weights_(parts.weights.add_feed_forward(description, limits_.hidden_size)),
        products_(gating_of(description)) {}

  const FeedForward& weights() const { return weights_; }
  const kernels::Gating& gating() const { return products_.gating(); }

  void take_scratch(Arena& arena) override {
    HiddenForms forms;
    forms.add(moe::wants_quantized_input({weights_.down}));
    products_.take_scratch(arena, limits_, weights_.width(), limits_.hidden_size, forms);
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
