#include "vulkan/program.h"

namespace moe::vulkan {

SublayerEnds::SublayerEnds(Inventory& inventory, Layout& layout, Sublayer& sublayer)
    : sublayer_(sublayer),
      width_(inventory.limits.hidden_size),
      input_(layout.port(inventory.limits.step_tokens, Layout::row_bytes(width_))),
      output_(layout.port(inventory.limits.step_tokens, Layout::row_bytes(width_))) {
  if (const Norm* norm = sublayer.plain_norm()) norm_ = inventory.weights.add(*norm, width_);
}

void SublayerEnds::record_entry(const Recorder& recorder) const {
  recorder.send(Layout::kCounts, 1);
  recorder.send(input_, recorder.rows());
  recorder.barrier();
  if (norm_.weight == nullptr) return;
  normalise(recorder, norm_, input_, width_);
  recorder.barrier();
}

void SublayerEnds::record_exit(const Recorder& recorder) const {
  recorder.barrier();
  recorder.fetch(output_);
}

void SublayerEnds::put_input(Station& station, const Compute& compute, int rows,
                             const Workspace& workspace) const {
  if (norm_.weight != nullptr) {
    station.put(compute, workspace.residual.streams, rows, width_, input_);
    return;
  }
  sublayer_.read(compute, rows, workspace, false);
  station.put(compute, workspace.input.floats, rows, width_, input_);
}

FeedForwardProgram::FeedForwardProgram(Inventory& inventory, Sublayer& sublayer,
                                       const DenseFeedForward& block, int sizes)
    : most_rows_(inventory.limits.step_tokens),
      sizes_(sizes),
      layout_(inventory),
      ends_(inventory, layout_, sublayer),
      stages_(inventory, layout_, block.weights(), block.gating()) {}

void FeedForwardProgram::record(Station& station) {
  station_ = &station;
  script_.record(station, most_rows_, sizes_, [&](const Recorder& recorder) {
    ends_.record_entry(recorder);
    stages_.widen(recorder, ends_.input());
    recorder.barrier();
    stages_.activate(recorder);
    recorder.barrier();
    stages_.narrow(recorder, ends_.output());
    ends_.record_exit(recorder);
  });
}

bool FeedForwardProgram::run(const Compute& compute, const Batch& batch,
                             const Workspace& workspace) {
  const int rows = batch.rows();
  return covers(sizes_, rows) && station_->begin({static_cast<Word>(rows)}, [&] {
    ends_.put_input(*station_, compute, rows, workspace);
    station_->stream().submit(script_.for_rows(rows));
    station_->wait(compute);
    station_->get(compute, ends_.output(), rows, workspace.output);
  });
}

LinearProgram::LinearProgram(Inventory& inventory, const Matrix& matrix, int sizes)
    : columns_(matrix.columns),
      sizes_(sizes),
      linear_(inventory.weights.add(Linear{&matrix})),
      layout_(inventory),
      input_(layout_.port(Network::kLogitRows, Layout::row_bytes(matrix.columns))),
      output_(layout_.port(Network::kLogitRows, Layout::row_bytes(matrix.rows))) {}

void LinearProgram::record(Station& station) {
  station_ = &station;
  script_.record(station, Network::kLogitRows, sizes_, [&](const Recorder& recorder) {
    recorder.send(Layout::kCounts, 1);
    recorder.send(input_, recorder.rows());
    recorder.barrier();
    project(recorder, linear_, input_, output_);
    recorder.barrier();
    recorder.fetch(output_);
  });
}

bool LinearProgram::run(const Compute& compute, const Rows& input, int rows, const Rows& output) {
  return covers(sizes_, rows) && station_->begin({static_cast<Word>(rows)}, [&] {
    station_->put(compute, input, rows, columns_, input_);
    station_->stream().submit(script_.for_rows(rows));
    station_->wait(compute);
    station_->get(compute, output_, rows, output);
  });
}

}  // namespace moe::vulkan
