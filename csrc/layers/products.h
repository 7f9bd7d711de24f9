// Matrix products as jobs for the pool. Threads share out weight rows, never a sum.
#pragma once

#include <span>

#include "layers/block.h"
#include "weights/matrix.h"

namespace moe {

// Some tokens' rows of an input: `count` of them from `first`, through `gather` if it is given.
struct Selection {
  int first;
  int count;
  const int32_t* gather = nullptr;
};

// The row group of a linear layer that starts at `row`, on the calling thread. `output` points at
// its first value for the first token.
void multiply_group(const Compute& compute, const Linear& linear, int row, const Activations& input,
                    Selection tokens, float* output, size_t output_stride);

struct Projection {
  Linear linear;
  Rows output;
};

// Applies each projection to the same tokens, all in one job. Outputs start at row 0.
void project(const Compute& compute, const Activations& input, Selection tokens,
             std::initializer_list<Projection> projections);

// The tokens that go through one feed-forward. They own the slots from `tokens.first` on.
struct Route {
  const FeedForward* weights;
  Selection tokens;
  int first_hidden = 0;  // GatedProducts' own
};

// down(silu(gate x) * up x) for any number of routes, whatever their formats: two jobs for each
// run of routes whose tokens together would fit in a step.
class GatedProducts {
 public:
  void take_scratch(Arena& arena, const Limits& limits, int width, HiddenForms forms);
  void run(const Compute& compute, const Activations& input, std::span<Route> routes,
           const Rows& slot_outputs) const;

 private:
  void run_together(const Compute& compute, const Activations& input, std::span<const Route> routes,
                    const Rows& slot_outputs) const;
  void gate_and_up(const Compute& compute, const Activations& input, const Route& route, int row,
                   int thread) const;

  Activations hidden_;
  float* thread_scratch_ = nullptr;
  size_t floats_per_product_ = 0;
  int hidden_rows_ = 0;
  int width_ = 0;
  int hidden_size_ = 0;
};

}  // namespace moe
