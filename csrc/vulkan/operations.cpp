#include "vulkan/operations.h"

namespace moe::vulkan {

using kernels::kRowGroup;

void MatmulKernel::dispatch(const Recorder& recorder, const Encoding& encoding, const Area& input,
                            const Area& output, ProductArguments arguments, Grid grid) const {
  arguments.codebook = address_of(encoding.codebook);
  arguments.inputs = recorder.at(input);
  arguments.outputs = recorder.at(output);
  arguments.groups = grid.x;
  arguments.group_bytes = encoding.group_bytes;
  arguments.columns = encoding.columns;
  arguments.input_stride = input.stride();
  arguments.output_stride = output.stride();
  const Word ragged = encoding.columns % 32 != 0 ? 1 : 0;
  if (tokens == kTileTokens) {
    grid.x = parts_of(grid.x, kTileRows / kRowGroup);
    recorder.dispatch({Shader::kProductMany, {encoding.format, ragged}}, arguments, grid);
  } else {
    recorder.dispatch({Shader::kProductFew, {encoding.format, ragged, tokens}}, arguments, grid);
  }
}

void project(const Recorder& recorder, const DeviceLinear& linear, const Area& input,
             const Area& output, Strides strides) {
  if (linear.weight == nullptr) return;
  const MatmulKernel matmul = MatmulKernel::suited_to(recorder.rows());
  for (const Stack::Piece& piece : linear.weight->pieces) {
    const size_t first_row = static_cast<size_t>(piece.first_group) * kRowGroup;
    ProductArguments arguments{};
    arguments.count = recorder.row_count();
    arguments.weights = piece.location.address();
    if (linear.bias != nullptr)
      arguments.bias = address_of(linear.bias) + first_row * sizeof(float);
    arguments.input_step = strides.input;
    arguments.output_step = strides.output;
    matmul.dispatch(recorder, linear.weight->encoding,
                    input.from_column(piece.first_matrix * strides.input),
                    output.from_column(piece.first_matrix * strides.output + first_row), arguments,
                    {static_cast<Word>(piece.groups), parts_of(recorder.rows(), matmul.tokens),
                     static_cast<Word>(piece.matrices)});
  }
}

void normalise(const Recorder& recorder, const DeviceNorm& norm, const Area& values, int width) {
  const NormaliseArguments arguments{
      .count = recorder.row_count(),
      .values = recorder.at(values),
      .weight = address_of(norm.weight),
      .stride = values.stride(),
      .width = static_cast<Word>(width),
      .epsilon = norm.epsilon,
  };
  recorder.dispatch({Shader::kNormalise}, arguments, {1, row_workgroups(recorder.rows())});
}

Hidden::Hidden(Layout& layout, size_t rows, const FeedForward& shapes,
               const kernels::Gating& gating)
    : gating_(gating),
      width_(shapes.width()),
      gated_(shapes.gate.weight != nullptr),
      alternating_(shapes.up.weight == nullptr),
      gates_(gated_ ? layout.area(rows, Layout::row_bytes(shapes.gate.weight->rows)) : Area{}),
      ups_(layout.area(rows, Layout::row_bytes(width_))) {}

void Hidden::activate(const Recorder& recorder, Address count, size_t most_rows) const {
  const GateArguments arguments{
      .count = count,
      .gates = gated_ ? recorder.at(gates_) : 0,
      .ups = alternating_ ? 0 : recorder.at(ups_),
      .outputs = recorder.at(activated()),
      .input_stride = (gated_ ? gates_ : ups_).stride(),
      .output_stride = activated().stride(),
      .width = static_cast<Word>(width_),
      .limit = gating_.limit,
      .sharpness = gating_.sharpness,
      .up_offset = gating_.up_offset,
  };
  recorder.dispatch({Shader::kGate, {static_cast<Word>(gating_.function)}}, arguments,
                    {parts_of(width_, kWideGroup), row_workgroups(most_rows)});
}

FeedForwardStages::FeedForwardStages(Requirements& requirements, Layout& layout,
                                     const FeedForward& weights, const kernels::Gating& gating)
    : gate_(requirements.weights.add(weights.gate)),
      up_(requirements.weights.add(weights.up)),
      down_(requirements.weights.add(weights.down)),
      hidden_(layout, requirements.limits.step_tokens, weights, gating) {}

void FeedForwardStages::widen(const Recorder& recorder, const Area& input) const {
  project(recorder, gate_, input, hidden_.gates());
  project(recorder, up_, input, hidden_.ups());
}

void FeedForwardStages::activate(const Recorder& recorder) const {
  hidden_.activate(recorder, recorder.row_count(), recorder.rows());
}

void FeedForwardStages::narrow(const Recorder& recorder, const Area& output) const {
  project(recorder, down_, hidden_.activated(), output);
}

}  // namespace moe::vulkan
