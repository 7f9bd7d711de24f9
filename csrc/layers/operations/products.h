// Matrix products as jobs for the pool. Threads divide the weight rows among them and never split a
// sum, so results do not depend on the number of threads.
#pragma once

#include <span>

#include "layers/operations/block.h"
#include "weights/weight_set.h"

namespace moe {

inline int row_groups(int rows) { return kernels::padded(rows) / kernels::kRowGroup; }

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
  const Rows& output;
};

// Applies each projection that has a weight to the same tokens, all in one job. Outputs start at
// row 0.
void project(const Compute& compute, const Activations& input, Selection tokens,
             std::initializer_list<Projection> projections);

// Quantizes one row of the input, if `reader` takes quantized input.
inline void ready_for(const Compute& compute, const Linear& reader, const Activations& input,
                      int row) {
  if (!wants_quantized_input({reader})) return;
  compute.kernels.quantize(input.floats[row], reader.weight->columns, input.quantized(row));
}

inline void multiply(float* values, int count, float factor) {
  for (int i = 0; i < count; ++i) values[i] *= factor;
}

// Normalises in place, with the norm's weights from `first_weight` on, if it has any.
inline void normalise(const Compute& compute, const Norm& norm, float* values, int width,
                      int first_weight = 0) {
  const float* weight = norm.weight != nullptr ? norm.weight->values + first_weight : nullptr;
  compute.kernels.rms_norm(values, weight, width, norm.epsilon, values);
}

// Matrices that each read their own slice of a row, and write their own slice of another.
class GroupedLinear {
 public:
  // Every field is a multiple of kRowGroup.
  struct Shape {
    int outputs;
    int inputs;
    int output_stride;
    int input_stride;
  };

  GroupedLinear(WeightSet& weights, std::span<const moe_tensor> matrices, const Shape& shape);

  const Shape& shape() const { return shape_; }
  std::span<const Linear> linears() const { return linears_; }

  // Quantizes the input first, if the matrices take it so.
  void run(const Compute& compute, int rows, const Activations& input, const Rows& output) const;

 private:
  Shape shape_;
  std::vector<Linear> linears_;
};

}  // namespace moe
