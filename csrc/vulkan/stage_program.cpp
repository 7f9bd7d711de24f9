#include "vulkan/stage_program.h"

namespace moe::vulkan {

StageProgram::StageProgram(Layout layout, const Areas& areas, const Stage& stage,
                           MakeBlock make_block)
    : areas_(areas), stage_(stage), size_(layout.limits().hidden_size) {
  if (stage.gain() != nullptr) return;
  if (stage.is_parallel()) sum_ = layout.floats(layout.step_tokens(), size_);
  sum_norm_ = layout.weights().add(stage.sum_norm(), size_);
  for (const Sublayer& sublayer : stage.sublayers()) {
    parts_.push_back({{layout, areas, *sublayer.connection()},
                      make_block(layout, sublayer),
                      layout.weights().add(sublayer.output_norm(), size_),
                      sublayer.scale()});
  }
}

void StageProgram::apply(const Run& run, const DeviceNorm& norm, const Area& values) const {
  if (norm.weight == nullptr) return;
  normalise(run.recorder, run.rows, norm, values, {values}, {size_});
  run.recorder.barrier();
}

void StageProgram::record(const Run& run) const {
  Recorder& recorder = run.recorder;
  for (const Part& part : parts_) {
    part.connection.read(run);
    recorder.barrier();
    part.block->record(run);
    recorder.barrier();
    apply(run, part.output_norm, areas_.output);
    if (stage_.is_parallel()) {
      add_scaled(run, sum_, &part == &parts_.front() ? 0 : 1, &areas_.output, part.scale);
    } else {
      part.connection.write(run, part.scale);
    }
    recorder.barrier();
  }
  if (stage_.is_parallel()) {
    apply(run, sum_norm_, sum_);
    add_scaled(run, areas_.streams, 1, &sum_, 1);
  }
  if (stage_.gain() != nullptr)
    add_scaled(run, areas_.streams, stage_.gain()->values[0], nullptr, 0);
  recorder.barrier();
}

}  // namespace moe::vulkan
