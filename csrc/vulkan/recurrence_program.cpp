#include "vulkan/recurrence_program.h"

namespace moe::vulkan {

RecurrenceProgram::RecurrenceProgram(MixerAreas& areas, RecurrenceSpec spec, int snapshots)
    : spec_(std::move(spec)),
      histories_(areas.layout(), spec_.convolution.carried_offset(),
                 sizeof(float) * spec_.convolution.history() * spec_.convolution.channels(),
                 snapshots),
      states_(areas.layout(), spec_.state_offset, sizeof(float) * spec_.key_size * width(),
              snapshots),
      recur_(areas.layout().compile(
          {Shader::recur, {static_cast<Word>(spec_.key_size), spec_.skip == nullptr ? 1U : 0U}})),
      moves_(areas, spec_.moves),
      gates_(areas.of(spec_.gates).floats),
      mixed_(areas.of(spec_.mixed)) {
  Layout& layout = areas.layout();
  Weights& weights = layout.weights();
  const Convolution& convolution = spec_.convolution;
  weight_ = weights.add(convolution.weight(), convolution.taps() * convolution.channels());
  bias_ = weights.add(convolution.bias(), convolution.channels());
  rates_ = weights.add(spec_.rates, spec_.heads);
  step_bias_ = weights.add(spec_.step_bias, spec_.heads);
  skip_ = weights.add(spec_.skip, spec_.heads);
  norm_ = weights.add(spec_.norm, spec_.norm_step > 0 ? width() : spec_.norm_width);
  for (const auto& input : spec_.inputs) {
    inputs_.push_back(areas.of(input.rows).floats);
    layout.pin(MOE_MAX_DRAFT_TOKENS * inputs_.back().row_bytes);
  }
  convolved_ = layout.floats(layout.step_tokens(), convolution.channels());
}

void RecurrenceProgram::allocate(DeviceContext& context, StatePools& state) {
  histories_.allocate(context, state);
  states_.allocate(context, state);
}

void RecurrenceProgram::decline(const Batch& batch) {
  histories_.decline(batch);
  states_.decline(batch);
}

void RecurrenceProgram::save_logs(const Run& run) const {
  Recorder& recorder = run.recorder;
  for (const Segment& segment : run.batch().segments) {
    for (size_t index = 0; segment.drafts > 0 && index < inputs_.size(); ++index) {
      const Area area = inputs_[index].from_row(segment.first_row);
      const Rows rows =
          recorder.fetch(recorder.pointer(area), segment.drafts * area.row_bytes).as_rows_of(area);
      const auto places = run.batch().places.subspan(segment.first_row, segment.drafts);
      recorder.then([&log = spec_.inputs[index].log, rows, places] {
        for (size_t row = 0; row < places.size(); ++row) log.save(places[row], rows[row]);
      });
    }
  }
}

void RecurrenceProgram::convolve(const Run& run, const SnapshotCache::Step& step) const {
  const Convolution& convolution = spec_.convolution;
  const ConvolveArguments arguments{
      .from = step.from,
      .to = step.to,
      .inputs = run.recorder.at(inputs_[0].from_row(step.first_row)),
      .outputs = run.recorder.at(convolved_.from_row(step.first_row)),
      .weight = address_of(weight_),
      .bias = address_of(bias_),
      .rows = static_cast<Word>(step.rows),
      .stride = convolved_.stride(),
      .channels = static_cast<Word>(convolution.channels()),
      .taps = static_cast<Word>(convolution.taps()),
      .dilation = static_cast<Word>(convolution.dilation()),
  };
  run.recorder.dispatch({Shader::convolve}, arguments,
                        quad_grid(convolution.channels(), step.rows + convolution.history()));
}

void RecurrenceProgram::recur(const Run& run, const SnapshotCache::Step& step) const {
  // Mesa's software driver silently ends a shader's loops after 65535 turns.
  constexpr int kMostRows = 512;
  Recorder& recorder = run.recorder;
  for (int done = 0; done < step.rows; done += kMostRows) {
    const int row = step.first_row + done;
    const RecurArguments arguments{
        .from = done == 0 ? step.from : step.to,
        .to = step.to,
        .inputs = recorder.at(convolved_.from_row(row)),
        .steps = recorder.at(inputs_[1].from_row(row)),
        .strengths = recorder.at(inputs_.back().from_row(row)),
        .rates = address_of(rates_),
        .step_bias = address_of(step_bias_),
        .skip = address_of(skip_),
        .outputs = recorder.at(mixed_.floats.from_row(row)),
        .rows = static_cast<Word>(std::min(kMostRows, step.rows - done)),
        .input_stride = convolved_.stride(),
        .step_stride = inputs_[1].stride(),
        .output_stride = mixed_.floats.stride(),
        .query_column = static_cast<Word>(spec_.query_column),
        .key_column = static_cast<Word>(spec_.key_column),
        .value_column = static_cast<Word>(spec_.value_column),
        .head_size = static_cast<Word>(spec_.head_size),
        .key_heads = static_cast<Word>(spec_.key_heads),
        .heads_cycle = spec_.heads_cycle ? 1U : 0U,
        .least_step = spec_.least_step,
        .most_step = spec_.most_step,
    };
    if (done > 0) recorder.barrier();
    recorder.dispatch(recur_, arguments, {parts_of(width(), kernels::kRowGroup)});
  }
}

void RecurrenceProgram::carry(const Run& run) {
  histories_.advance(run, [&](const SnapshotCache::Step& step) { convolve(run, step); });
  run.recorder.barrier();
  states_.advance(run, [&](const SnapshotCache::Step& step) { recur(run, step); });
  run.recorder.barrier();
}

void RecurrenceProgram::record(const Run& run) {
  using Gate = RecurrenceSpec::Gate;
  run.recorder.barrier();
  moves_.record(run);
  save_logs(run);
  carry(run);
  const Word mode = spec_.gate == Gate::kSiluThenNorm   ? kSiluThenNorm
                    : spec_.gate == Gate::kNormThenSilu ? kNormThenSilu
                                                        : kNormThenSigmoid;
  normalise(run.recorder, run.rows, norm_, mixed_.floats, mixed_,
            {spec_.norm_width, width() / spec_.norm_width, spec_.norm_step, mode, gates_});
}

void RecurrenceProgram::replay(const Run& run) {
  Recorder& recorder = run.recorder;
  for (const Segment& segment : run.batch().segments) {
    for (size_t index = 0; index < inputs_.size(); ++index) {
      const Area area = inputs_[index].from_row(segment.first_row);
      const Rows rows =
          recorder.send(recorder.pointer(area), segment.rows * area.row_bytes).as_rows_of(area);
      for (int row = 0; row < segment.rows; ++row) {
        spec_.inputs[index].log.load(run.batch().places[segment.first_row + row], rows[row]);
      }
    }
  }
  recorder.barrier();
  carry(run);
}

}  // namespace moe::vulkan
