#include "vulkan/mixer_program.h"

#include <set>

namespace moe::vulkan {

// Turns what one half of a mixer asks for into commands, with a barrier wherever one reads what
// another has written.
class MixerProgram::Translator final : public Projector {
 public:
  Translator(Requirements& requirements, Layout& layout, Half& half, const Rows& end,
             const Area& area)
      : requirements_(requirements), layout_(layout), half_(half), areas_{{&end, area}} {}

  // What was read before it was written comes from the CPU, and what was written can go to it.
  void cross_with_inputs() const { cross_with(inputs_); }
  void cross_with_outputs() const { cross_with(outputs_); }

  void project(const Activations& input, std::initializer_list<Projection> projections) override {
    const Area source = read(input.floats);
    for (const Projection& projection : projections) {
      if (projection.linear.weight == nullptr) continue;
      add_product(requirements_.weights.add(projection.linear), source, write(projection.output),
                  {});
    }
  }

  void project(const GroupedLinear& grouped, const Activations& input,
               const Rows& output) override {
    const Area source = read(input.floats);
    const Area target = write(output);
    const Strides strides{static_cast<Word>(grouped.shape().input_stride),
                          static_cast<Word>(grouped.shape().output_stride)};
    const std::span<const Linear> all = grouped.linears();
    for (size_t first = 0, end = 0; first < all.size(); first = end) {
      while (end < all.size() && all[end].weight->format == all[first].weight->format) ++end;
      add_product({requirements_.weights.add(all.subspan(first, end - first))},
                  source.from_column(first * strides.input),
                  target.from_column(first * strides.output), strides);
    }
  }

  void ready(const Linear& /*reader*/, const Activations& /*input*/) override {}

  void normalise(const Norm& norm, const Activations& values, int width) override {
    add_barrier();
    half_.commands.emplace_back(
        [own = requirements_.weights.add(norm, width), area = write(values.floats),
         width](const Recorder& recorder) { vulkan::normalise(recorder, own, area, width); });
  }

  bool any(FunctionRef<bool(const Place&)> /*test*/) override { return true; }

 private:
  Area area_of(const Rows& rows, std::vector<const Rows*>& newcomers) {
    if (!areas_.contains(&rows)) {
      areas_[&rows] = layout_.area(requirements_.limits.step_tokens, rows.stride * sizeof(float));
      newcomers.push_back(&rows);
    }
    return areas_[&rows];
  }
  Area read(const Rows& rows) {
    if (unsettled_.contains(&rows)) add_barrier();
    return area_of(rows, inputs_);
  }
  Area write(const Rows& rows) {
    unsettled_.insert(&rows);
    return area_of(rows, outputs_);
  }
  void add_barrier() {
    half_.commands.emplace_back([](const Recorder& recorder) { recorder.barrier(); });
    unsettled_.clear();
  }
  void add_product(DeviceLinear linear, Area source, Area target, Strides strides) {
    half_.commands.emplace_back([=](const Recorder& recorder) {
      vulkan::project(recorder, linear, source, target, strides);
    });
  }
  void cross_with(const std::vector<const Rows*>& list) const {
    for (const Rows* rows : list) {
      half_.transfers.push_back(
          {rows, layout_.with_staging(areas_.at(rows), requirements_.limits.step_tokens)});
    }
  }

  Requirements& requirements_;
  Layout& layout_;
  Half& half_;
  std::map<const Rows*, Area> areas_;
  std::vector<const Rows*> inputs_;
  std::vector<const Rows*> outputs_;
  std::set<const Rows*> unsettled_;
};

MixerProgram::MixerProgram(Requirements& requirements, Sublayer& sublayer, const Mixer& mixer,
                           int sizes)
    : mixer_(mixer),
      most_rows_(requirements.limits.step_tokens),
      sizes_(sizes),
      layout_(requirements),
      io_(requirements, layout_, sublayer) {
  const Activations input;
  Translator entering(requirements, layout_, entering_, input.floats, io_.input());
  mixer.enter(entering, input);
  entering.cross_with_outputs();

  const Rows output;
  Translator leaving(requirements, layout_, leaving_, output, io_.output());
  mixer.leave(leaving, output);
  leaving.cross_with_inputs();
}

void MixerProgram::record(DeviceContext& context) {
  context_ = &context;
  entering_.command_buffers.record(context, most_rows_, sizes_, [&](const Recorder& recorder) {
    io_.record_entry(recorder);
    for (const auto& command : entering_.commands) command(recorder);
    recorder.barrier();
    for (const Transfer& transfer : entering_.transfers) recorder.fetch(transfer.staged);
  });
  leaving_.command_buffers.record(context, most_rows_, sizes_, [&](const Recorder& recorder) {
    for (const Transfer& transfer : leaving_.transfers)
      recorder.send(transfer.staged, recorder.rows());
    recorder.barrier();
    for (const auto& command : leaving_.commands) command(recorder);
    io_.record_exit(recorder);
  });
}

bool MixerProgram::run(const Compute& compute, const Batch& batch, const Workspace& workspace) {
  const int rows = batch.rows();
  return covers(sizes_, rows) && context_->begin({static_cast<Word>(rows)}, [&] {
    io_.put_input(*context_, compute, rows, workspace);
    context_->stream().submit(entering_.command_buffers.for_rows(rows),
                              leaving_.command_buffers.for_rows(rows));
    context_->wait(compute);
    for (const auto& [own, staged] : entering_.transfers)
      context_->get(compute, staged, rows, *own);

    mixer_.mix(compute, batch);

    for (const auto& [own, staged] : leaving_.transfers) {
      context_->put(compute, *own, rows, static_cast<int>(own->stride), staged);
    }
    context_->stream().open_gate();
    context_->wait(compute);
    context_->get(compute, io_.output(), rows, workspace.output);
  });
}

}  // namespace moe::vulkan
