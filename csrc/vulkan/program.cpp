#include "vulkan/program.h"

namespace moe::vulkan {

SublayerIo::SublayerIo(Requirements& requirements, Layout& layout, Sublayer& sublayer)
    : sublayer_(sublayer),
      width_(requirements.limits.hidden_size),
      input_(layout.staged_area(requirements.limits.step_tokens, Layout::row_bytes(width_))),
      output_(layout.staged_area(requirements.limits.step_tokens, Layout::row_bytes(width_))) {
  if (const Norm* norm = sublayer.plain_norm()) norm_ = requirements.weights.add(*norm, width_);
}

void SublayerIo::record_entry(const Recorder& recorder) const {
  recorder.send(Layout::kCounts, 1);
  recorder.send(input_, recorder.rows());
  recorder.barrier();
  if (norm_.weight == nullptr) return;
  normalise(recorder, norm_, input_, width_);
  recorder.barrier();
}

void SublayerIo::record_exit(const Recorder& recorder) const {
  recorder.barrier();
  recorder.fetch(output_);
}

void SublayerIo::put_input(DeviceContext& context, const Compute& compute, int rows,
                           const Workspace& workspace) const {
  if (norm_.weight != nullptr) {
    context.put(compute, workspace.residual.streams, rows, width_, input_);
    return;
  }
  sublayer_.read(compute, rows, workspace, false);
  context.put(compute, workspace.input.floats, rows, width_, input_);
}

FeedForwardProgram::FeedForwardProgram(Requirements& requirements, Sublayer& sublayer,
                                       const DenseFeedForward& block, int sizes)
    : most_rows_(requirements.limits.step_tokens),
      sizes_(sizes),
      layout_(requirements),
      io_(requirements, layout_, sublayer),
      stages_(requirements, layout_, block.weights(), block.gating()) {}

void FeedForwardProgram::record(DeviceContext& context) {
  context_ = &context;
  command_buffers_.record(context, most_rows_, sizes_, [&](const Recorder& recorder) {
    io_.record_entry(recorder);
    stages_.widen(recorder, io_.input());
    recorder.barrier();
    stages_.activate(recorder);
    recorder.barrier();
    stages_.narrow(recorder, io_.output());
    io_.record_exit(recorder);
  });
}

bool FeedForwardProgram::run(const Compute& compute, const Batch& batch,
                             const Workspace& workspace) {
  const int rows = batch.rows();
  return covers(sizes_, rows) && context_->begin({static_cast<Word>(rows)}, [&] {
    io_.put_input(*context_, compute, rows, workspace);
    context_->stream().submit(command_buffers_.for_rows(rows));
    context_->wait(compute);
    context_->get(compute, io_.output(), rows, workspace.output);
  });
}

LinearProgram::LinearProgram(Requirements& requirements, const Matrix& matrix, int sizes)
    : columns_(matrix.columns),
      sizes_(sizes),
      linear_(requirements.weights.add(Linear{&matrix})),
      layout_(requirements),
      input_(layout_.staged_area(Network::kLogitRows, Layout::row_bytes(matrix.columns))),
      output_(layout_.staged_area(Network::kLogitRows, Layout::row_bytes(matrix.rows))) {}

void LinearProgram::record(DeviceContext& context) {
  context_ = &context;
  command_buffers_.record(context, Network::kLogitRows, sizes_, [&](const Recorder& recorder) {
    recorder.send(Layout::kCounts, 1);
    recorder.send(input_, recorder.rows());
    recorder.barrier();
    project(recorder, linear_, input_, output_);
    recorder.barrier();
    recorder.fetch(output_);
  });
}

bool LinearProgram::run(const Compute& compute, const Rows& input, int rows, const Rows& output) {
  return covers(sizes_, rows) && context_->begin({static_cast<Word>(rows)}, [&] {
    context_->put(compute, input, rows, columns_, input_);
    context_->stream().submit(command_buffers_.for_rows(rows));
    context_->wait(compute);
    context_->get(compute, output_, rows, output);
  });
}

}  // namespace moe::vulkan
