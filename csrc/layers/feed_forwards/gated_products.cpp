#include "layers/feed_forwards/gated_products.h"

#include <algorithm>
#include <utility>

namespace moe {

using kernels::kRowGroup;

void GatedProducts::take_scratch(Arena& arena, const Limits& limits, int width, int outputs,
                                 HiddenForms forms) {
  hidden_rows_ = limits.step_tokens;
  hidden_ =
      Activations(arena, forms.floats ? hidden_rows_ : 0, forms.blocks ? hidden_rows_ : 0, width);
  floats_per_product_ = static_cast<size_t>(limits.step_tokens) * kRowGroup;
  thread_scratch_ = arena.take<float>(2 * floats_per_product_ * limits.threads);
  width_ = width;
  outputs_ = outputs;
}

// Two row groups hold one group's gates and ups.
void GatedProducts::multiply_alternating(const Compute& compute, const Activations& input,
                                         const Route& route, int row, float* gate,
                                         float* up) const {
  const Linear& both = route.weights->gate;
  multiply_group(compute, both, 2 * row, input, route.tokens, gate, kRowGroup);
  if (2 * row + kRowGroup < both.weight->rows) {
    multiply_group(compute, both, 2 * row + kRowGroup, input, route.tokens, up, kRowGroup);
  } else {
    std::fill_n(up, route.tokens.count * kRowGroup, 0.0F);
  }
  for (int token = 0; token < route.tokens.count; ++token, gate += kRowGroup, up += kRowGroup) {
    float pairs[2 * kRowGroup];
    std::copy_n(gate, kRowGroup, pairs);
    std::copy_n(up, kRowGroup, pairs + kRowGroup);
    for (int i = 0; i < kRowGroup; ++i) gate[i] = pairs[2 * i];
    for (int i = 0; i < kRowGroup; ++i) up[i] = pairs[2 * i + 1];
  }
}

// A row group is also one block of the down projection's input, so the thread that computes it
// can activate and quantize it while it is in L1.
void GatedProducts::gate_and_up(const Compute& compute, const Activations& input,
                                const Route& route, int row, int thread) const {
  static_assert(kRowGroup == kernels::QuantizedBlock::kWidth);
  float* gate = thread_scratch_ + 2 * floats_per_product_ * thread;
  float* up = gate + floats_per_product_;
  if (route.weights->up.weight == nullptr) {
    multiply_alternating(compute, input, route, row, gate, up);
  } else if (route.weights->gate.weight == nullptr) {
    multiply_group(compute, route.weights->up, row, input, route.tokens, gate, kRowGroup);
    up = nullptr;
  } else {
    multiply_group(compute, route.weights->gate, row, input, route.tokens, gate, kRowGroup);
    multiply_group(compute, route.weights->up, row, input, route.tokens, up, kRowGroup);
  }
  compute.kernels.activate(gating_, gate, up, route.tokens.count * kRowGroup, gate);

  const bool quantize = wants_quantized_input({route.weights->down});
  for (int token = 0; token < route.tokens.count; ++token) {
    const float* values = gate + token * kRowGroup;
    const int slot = route.first_hidden + token;
    if (quantize) {
      compute.kernels.quantize(values, kRowGroup, hidden_.quantized(slot) + row / kRowGroup);
    } else {
      std::copy_n(values, kRowGroup, hidden_.floats[slot] + row);
    }
  }
}

void GatedProducts::run(const Compute& compute, const Activations& input, std::span<Route> routes,
                        const Rows& slot_outputs) const {
  while (!routes.empty()) {
    size_t count = 0;
    for (int rows = 0; count < routes.size() && rows + routes[count].tokens.count <= hidden_rows_;
         ++count) {
      routes[count].first_hidden = std::exchange(rows, rows + routes[count].tokens.count);
    }
    run_together(compute, input, routes.first(count), slot_outputs);
    routes = routes.subspan(count);
  }
}

void GatedProducts::run_together(const Compute& compute, const Activations& input,
                                 std::span<const Route> routes, const Rows& slot_outputs) const {
  const int count = static_cast<int>(routes.size());
  const int up_groups = row_groups(width_);
  compute.pool.run(count * up_groups, [&](int piece, int thread) {
    const Route& route = routes[piece / up_groups];
    const int row = piece % up_groups * kRowGroup;
    if (row < route.weights->width()) gate_and_up(compute, input, route, row, thread);
  });

  const int down_groups = row_groups(outputs_);
  compute.pool.run(count * down_groups, [&](int piece, int /*thread*/) {
    const Route& route = routes[piece / down_groups];
    const int row = piece % down_groups * kRowGroup;
    multiply_group(compute, route.weights->down, row, hidden_,
                   {route.first_hidden, route.tokens.count}, slot_outputs[route.tokens.first] + row,
                   slot_outputs.stride);
  });
}

}  // namespace moe
