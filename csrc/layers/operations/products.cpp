#include "layers/operations/products.h"

namespace moe {
namespace {

using kernels::kRowGroup;

int groups_of(const Projection& projection) {
  return projection.linear.weight == nullptr ? 0 : row_groups(projection.linear.weight->rows);
}

// Calls body(group, first token, tokens) for runs of the tokens. Every row group rereads its
// tokens, so a run of them should fit in L2.
template <class Body>
void share_out(const Compute& compute, int groups, int tokens, const Body& body) {
  constexpr int kRunTokens = 128;
  const int runs = (tokens + kRunTokens - 1) / kRunTokens;
  // Claiming a piece stalls a thread's reads, so an output head's many groups go several at a time.
  // That reads it 4% sooner on Zen 5, and leaves each thread enough pieces to finish together.
  constexpr int kPiecesOfAThread = 128;
  const int step = std::max(1, groups / (kPiecesOfAThread * compute.pool.size()));
  const int pieces = (groups + step - 1) / step;
  compute.pool.run(runs * pieces, [&](int piece, int /*thread*/) {
    const int first = piece / pieces * tokens / runs;
    const int count = (piece / pieces + 1) * tokens / runs - first;
    const int start = piece % pieces * step;
    for (int group = start; group < std::min(start + step, groups); ++group)
      body(group, first, count);
  });
}

}  // namespace

void multiply_group(const Compute& compute, const Linear& linear, int row, const Activations& input,
                    Selection tokens, float* output, size_t output_stride) {
  const Matrix& matrix = *linear.weight;
  kernels::Product product{
      .weights = matrix.group_of(row),
      .columns = matrix.columns,
      .inputs = reinterpret_cast<const uint8_t*>(input.floats.values),
      .input_bytes = input.floats.stride * sizeof(float),
      .gather = nullptr,
      .tokens = tokens.count,
      .outputs = output,
      .output_stride = output_stride,
  };
  if (matrix.format->quantized_input) {
    product.inputs = reinterpret_cast<const uint8_t*>(input.blocks);
    product.input_bytes = input.block_stride * sizeof(kernels::QuantizedBlock);
  }
  if (tokens.gather != nullptr) {
    product.gather = tokens.gather + tokens.first;
  } else {
    product.inputs += tokens.first * product.input_bytes;
  }
  matrix.format->multiply(product);
  if (linear.bias == nullptr) return;
  for (int token = 0; token < tokens.count; ++token) {
    compute.kernels.add_scaled(output + token * output_stride, linear.bias->values + row, 1,
                               kRowGroup);
  }
}

void project(const Compute& compute, const Activations& input, Selection tokens,
             std::initializer_list<Projection> projections) {
  int groups = 0;
  for (const Projection& each : projections) groups += groups_of(each);
  share_out(compute, groups, tokens.count, [&](int group, int first, int count) {
    const Projection* projection = projections.begin();
    for (; group >= groups_of(*projection); ++projection) group -= groups_of(*projection);
    const int row = group * kRowGroup;
    multiply_group(compute, projection->linear, row, input,
                   {tokens.first + first, count, tokens.gather}, projection->output[first] + row,
                   projection->output.stride);
  });
}

GroupedLinear::GroupedLinear(WeightSet& weights, std::span<const moe_tensor> matrices,
                             const Shape& shape)
    : shape_(shape) {
  for (const moe_tensor& matrix : matrices) {
    linears_.push_back({weights.add_matrix(matrix, shape.outputs, shape.inputs)});
  }
}

void GroupedLinear::run(const Compute& compute, int rows, const Activations& input,
                        const Rows& output) const {
  const auto count = static_cast<int>(linears_.size());
  const auto slice = [&](int index) { return input.from_column(index * shape_.input_stride); };
  compute.pool.for_rows(rows, [&](int row) {
    for (int index = 0; index < count; ++index)
      ready_for(compute, linears_[index], slice(index), row);
  });
  const int groups = row_groups(shape_.outputs);
  share_out(compute, count * groups, rows, [&](int group, int first, int tokens) {
    const int index = group / groups;
    const int row = group % groups * kRowGroup;
    multiply_group(compute, linears_[index], row, slice(index), {first, tokens},
                   output[first] + index * shape_.output_stride + row, output.stride);
  });
}

}  // namespace moe
