#include "vulkan/connection_program.h"

#include <cmath>

namespace moe::vulkan {

static_assert(static_cast<Word>(Connection::Spec::Kind::kGated) == kGatedStreams &&
              static_cast<Word>(Connection::Spec::Kind::kSinkhorn) == kSinkhornStreams);

ConnectionProgram::ConnectionProgram(Layout layout, const Areas& areas,
                                     const Connection& connection)
    : areas_(areas),
      spec_(connection.spec()),
      streams_(layout.limits().streams),
      size_(layout.limits().hidden_size) {
  Weights& weights = layout.weights();
  const int width = layout.limits().streams * size_;
  norm_ = weights.add(spec_.norm, spec_.kind == Kind::kGated ? width : size_);
  if (spec_.kind == Kind::kOneStream) return;
  shares_ = weights.add(spec_.shares);
  normalised_ = layout.values(layout.step_tokens(), width);
  if (spec_.kind == Kind::kGated) {
    down_ = weights.add(spec_.down);
    up_ = weights.add(spec_.up);
    narrow_ = layout.values(layout.step_tokens(), spec_.down.weight->rows);
    gates_ = layout.floats(layout.step_tokens(), width);
  } else {
    bias_ = weights.add(spec_.bias, spec_.shares.weight->rows);
    scales_ = weights.add(spec_.scales, 1);  // up to three, within the padding
  }
}

void ConnectionProgram::blend(const Run& run, const Area& streams, const Area& shares,
                              const Values& target) const {
  const BlendArguments arguments{
      .target = run.recorder.target(target),
      .streams = run.recorder.at(streams),
      .shares = run.recorder.at(shares),
      .stride = streams.stride(),
      .share_stride = shares.stride(),
      .width = static_cast<Word>(size_),
  };
  run.recorder.barrier();
  run.recorder.dispatch({Shader::blend, {streams_, static_cast<Word>(spec_.kind)}}, arguments,
                        quad_grid(size_, run.rows));
}

void ConnectionProgram::read_gated(const Run& run) const {
  Recorder& recorder = run.recorder;
  normalise(recorder, run.rows, norm_, areas_.streams, normalised_,
            {size_, static_cast<int>(streams_), size_});
  recorder.barrier();
  project(recorder, run.rows, down_, normalised_, narrow_.floats);
  project(recorder, run.rows, shares_, normalised_, areas_.shares);
  recorder.barrier();
  GateArguments silu{};
  silu.target = recorder.target(narrow_);
  silu.ups = silu.target.floats;
  silu.rows = run.rows;
  silu.input_stride = silu.target.stride;
  silu.width = narrow_.floats.width();
  silu.input_scale = 1 / static_cast<float>(streams_);
  silu.limit = INFINITY;
  silu.sharpness = 1;
  recorder.dispatch({Shader::gate, {kernels::Gating::kSilu}}, silu,
                    quad_grid(narrow_.floats.width(), run.rows));
  recorder.barrier();
  project(recorder, run.rows, up_, narrow_, gates_);
  blend(run, normalised_.floats, gates_, areas_.input);
}

void ConnectionProgram::read_sinkhorn(const Run& run) const {
  Recorder& recorder = run.recorder;
  normalise(recorder, run.rows, {nullptr, norm_.epsilon}, areas_.streams, normalised_,
            {areas_.streams.width()});
  recorder.barrier();
  project(recorder, run.rows, shares_, normalised_, areas_.shares);
  recorder.barrier();
  const SettleArguments arguments{
      .shares = recorder.at(areas_.shares),
      .scales = address_of(scales_),
      .bias = address_of(bias_),
      .rows = run.rows,
      .stride = areas_.shares.stride(),
      .iterations = static_cast<Word>(spec_.iterations),
      .epsilon = spec_.epsilon,
  };
  const Word writes = spec_.shares.weight->rows > static_cast<int>(streams_) ? 1 : 0;
  recorder.dispatch({Shader::settle, {streams_, writes}}, arguments, {parts_of(run.rows, 32)});
  blend(run, areas_.streams, areas_.shares, {areas_.input.floats});
  recorder.barrier();
  normalise(recorder, run.rows, norm_, areas_.input.floats, areas_.input, {size_});
}

void ConnectionProgram::read(const Run& run) const {
  if (spec_.kind == Kind::kGated) return read_gated(run);
  if (spec_.kind == Kind::kSinkhorn) return read_sinkhorn(run);
  normalise(run.recorder, run.rows, norm_, areas_.streams, areas_.input, {size_});
}

void ConnectionProgram::write(const Run& run, float scale) const {
  const JoinArguments arguments{
      .streams = run.recorder.at(areas_.streams),
      .outputs = run.recorder.at(areas_.output),
      .shares = run.recorder.at(areas_.shares),
      .stride = areas_.streams.stride(),
      .output_stride = areas_.output.stride(),
      .share_stride = areas_.shares.stride(),
      .width = static_cast<Word>(kernels::padded(size_)),
      .kept = 1,
      .scale = scale,
  };
  run.recorder.dispatch({Shader::join, {streams_, static_cast<Word>(spec_.kind)}}, arguments,
                        quad_grid(size_, run.rows));
}

void add_scaled(const Run& run, const Area& target, float kept, const Area* source, float scale) {
  JoinArguments arguments{};
  arguments.streams = run.recorder.at(target);
  arguments.stride = target.stride();
  arguments.width = target.width();
  arguments.kept = kept;
  if (source != nullptr) {
    arguments.outputs = run.recorder.at(*source);
    arguments.output_stride = source->stride();
    arguments.scale = scale;
  }
  run.recorder.dispatch({Shader::join, {1, kOneStream}}, arguments,
                        quad_grid(target.width(), run.rows));
}

}  // namespace moe::vulkan
