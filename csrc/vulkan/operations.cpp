#include "vulkan/operations.h"

namespace moe::vulkan {

using kernels::kRowGroup;

void Multiplier::dispatch(const Recorder& recorder, const Coding& coding, const Area& input,
                          const Area& output, ProductArguments arguments, Grid grid) const {
  arguments.codebook = address_of(coding.codebook);
  arguments.inputs = recorder.at(input);
  arguments.outputs = recorder.at(output);
  arguments.groups = grid.x;
  arguments.group_bytes = coding.group_bytes;
  arguments.columns = coding.columns;
  arguments.input_stride = input.stride();
  arguments.output_stride = output.stride();
  const Word ragged = coding.columns % 32 != 0 ? 1 : 0;
  if (tokens == kTileTokens) {
    grid.x = parts_of(grid.x, kTileRows / kRowGroup);
    recorder.dispatch({Shader::kProductMany, {coding.format, ragged}}, arguments, grid);
  } else {
    recorder.dispatch({Shader::kProductFew, {coding.format, ragged, tokens}}, arguments, grid);
  }
}

void project(const Recorder& recorder, const DeviceLinear& linear, const Area& input,
             const Area& output, Steps steps) {
  if (linear.weight == nullptr) return;
  const Multiplier multiplier = Multiplier::suited_to(recorder.rows());
  for (const Stack::Piece& piece : linear.weight->pieces) {
    const size_t first_row = static_cast<size_t>(piece.first_group) * kRowGroup;
    ProductArguments arguments{};
    arguments.count = recorder.row_count();
    arguments.weights = piece.spot.address();
    if (linear.bias != nullptr)
      arguments.bias = address_of(linear.bias) + first_row * sizeof(float);
    arguments.input_step = steps.input;
    arguments.output_step = steps.output;
    multiplier.dispatch(
        recorder, linear.weight->coding, input.from_column(piece.first_matrix * steps.input),
        output.from_column(piece.first_matrix * steps.output + first_row), arguments,
        {static_cast<Word>(piece.groups), parts_of(recorder.rows(), multiplier.tokens),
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
      alternating_(shapes.up.weight == nullptr),
      gates_(layout.area(rows, Layout::row_bytes(shapes.gate.weight->rows))),
      ups_(layout.area(rows, Layout::row_bytes(width_))) {}

void Hidden::activate(const Recorder& recorder, Address count, size_t most_rows) const {
  const GateArguments arguments{
      .count = count,
      .gates = recorder.at(gates_),
      .ups = alternating_ ? 0 : recorder.at(ups_),
      .outputs = recorder.at(activated()),
      .input_stride = gates_.stride(),
      .output_stride = activated().stride(),
      .width = static_cast<Word>(width_),
      .limit = gating_.limit,
      .sharpness = gating_.sharpness,
      .up_offset = gating_.up_offset,
  };
  recorder.dispatch({Shader::kGate}, arguments,
                    {parts_of(width_, kWideGroup), row_workgroups(most_rows)});
}

FeedForwardStages::FeedForwardStages(Inventory& inventory, Layout& layout,
                                     const FeedForward& weights, const kernels::Gating& gating)
    : gate_(inventory.weights.add(weights.gate)),
      up_(inventory.weights.add(weights.up)),
      down_(inventory.weights.add(weights.down)),
      hidden_(layout, inventory.limits.step_tokens, weights, gating) {}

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
