#include "vulkan/operations.h"

namespace moe::vulkan {

using kernels::kRowGroup;

Kernel MatmulKernel::kernel_for(const Encoding& encoding, bool has_integer_dots) const {
  const bool integer = has_integer_dots && encoding.is_integer;
  const Word ragged = encoding.columns % kRowGroup != 0 ? 1 : 0;
  if (tokens == kTileTokens) {
    return {integer ? Shader::integer_many : Shader::product_many, {encoding.format, ragged}};
  }
  return {integer ? Shader::integer_few : Shader::product_few, {encoding.format, ragged, tokens}};
}

void MatmulKernel::dispatch(Recorder& recorder, const Encoding& encoding, const Values& input,
                            const Area& output, ProductArguments arguments, Grid grid,
                            Word input_step) const {
  const bool integer = recorder.has_integer_dots() && encoding.is_integer;
  const Area& source = integer ? input.blocks : input.floats;
  arguments.codebook = address_of(encoding.codebook);
  arguments.inputs = recorder.at(source);
  arguments.outputs = recorder.at(output);
  arguments.groups = grid.x;
  arguments.group_bytes = encoding.group_bytes;
  arguments.columns = encoding.columns;
  arguments.input_row_bytes = source.row_bytes;
  arguments.input_step_bytes =
      integer ? input_step / kRowGroup * kBlockBytes : input_step * sizeof(float);
  arguments.output_stride = output.stride();
  if (tokens == kTileTokens) grid.x = parts_of(grid.x, kTileRows / kRowGroup);
  recorder.dispatch(kernel_for(encoding, integer), arguments, grid);
}

void project(Recorder& recorder, Word rows, const DeviceLinear& linear, const Values& input,
             const Area& output, Strides strides) {
  if (linear.weight == nullptr) return;
  const MatmulKernel matmul = MatmulKernel::suited_to(rows);
  for (const Stack::Piece& piece : linear.weight->pieces) {
    const size_t first_row = static_cast<size_t>(piece.first_group) * kRowGroup;
    ProductArguments arguments{};
    arguments.tokens = rows;
    arguments.weights = piece.location.address();
    if (linear.bias != nullptr) {
      arguments.bias = address_of(linear.bias) + first_row * sizeof(float);
    }
    arguments.output_step = strides.output;
    matmul.dispatch(recorder, linear.weight->encoding,
                    input.from_column(piece.first_matrix * strides.input),
                    output.from_column(piece.first_matrix * strides.output + first_row), arguments,
                    {static_cast<Word>(piece.groups), parts_of(rows, matmul.tokens),
                     static_cast<Word>(piece.matrices)},
                    strides.input);
  }
}

void normalise(Recorder& recorder, Word rows, const DeviceNorm& norm, const Area& source,
               const Values& target, const NormGroups& groups) {
  const NormaliseArguments arguments{
      .target = recorder.target(target),
      .source = recorder.at(source),
      .weight = address_of(norm.weight),
      .gates = recorder.at(groups.gates),
      .source_stride = source.stride(),
      .width = static_cast<Word>(groups.width),
      .weight_step = static_cast<Word>(groups.weight_step),
      .epsilon = norm.epsilon,
  };
  recorder.dispatch({Shader::normalise, {groups.mode}}, arguments,
                    {static_cast<Word>(groups.count), rows});
}

void quantize(Recorder& recorder, Word rows, const Values& values) {
  if (recorder.target(values).blocks == 0) return;
  normalise(recorder, rows, {}, values.floats, values,
            {.width = values.floats.width(), .mode = kQuantizeOnly});
}

void copy_rows(ThreadPool& pool, Word rows, int width, const Rows& source, const Rows& target) {
  pool.for_rows(static_cast<int>(rows),
                [&](int row) { std::copy_n(source[row], kernels::padded(width), target[row]); });
}

Hidden::Hidden(Layout& layout, size_t rows, const FeedForward& shapes,
               const kernels::Gating& gating)
    : gating_(gating),
      width_(shapes.width()),
      gated_(shapes.gate.weight != nullptr),
      alternating_(shapes.up.weight == nullptr),
      gates_(gated_ ? layout.floats(rows, shapes.gate.weight->rows) : Area{}),
      ups_{layout.floats(rows, width_),
           wants_quantized_input({shapes.down}) ? layout.blocks(rows, width_) : Area{}} {}

void Hidden::activate(Recorder& recorder, Word rows, Address counts) const {
  constexpr Word kMostWorkgroups = 1 << 14;  // the shader loops over any more rows
  const GateArguments arguments{
      .target = recorder.target(ups_),
      .counts = counts,
      .gates = gated_ ? recorder.at(gates_) : 0,
      .ups = alternating_ ? 0 : recorder.at(ups()),
      .rows = rows,
      .input_stride = (gated_ ? gates_ : ups()).stride(),
      .width = static_cast<Word>(width_),
      .input_scale = 1,
      .limit = gating_.limit,
      .sharpness = gating_.sharpness,
      .up_offset = gating_.up_offset,
  };
  recorder.dispatch({Shader::gate, {static_cast<Word>(gating_.function)}}, arguments,
                    quad_grid(width_, std::min(rows, kMostWorkgroups)));
}

FeedForwardStages::FeedForwardStages(Layout& layout, const FeedForward& weights,
                                     const kernels::Gating& gating)
    : gate_(layout.weights().add(weights.gate)),
      up_(layout.weights().add(weights.up)),
      down_(layout.weights().add(weights.down)),
      hidden_(layout, layout.step_tokens(), weights, gating) {}

void FeedForwardStages::widen(Recorder& recorder, Word rows, const Values& input) const {
  project(recorder, rows, gate_, input, hidden_.gates());
  project(recorder, rows, up_, input, hidden_.ups());
}

void FeedForwardStages::narrow(Recorder& recorder, Word rows, const Area& output) const {
  project(recorder, rows, down_, hidden_.activated(), output);
}

}  // namespace moe::vulkan
