#include "vulkan/mixer_program.h"

namespace moe::vulkan {

const Values& MixerAreas::of(const Rows& rows, bool with_blocks) {
  Values& values = areas_[&rows];
  if (values.floats.row_bytes == 0) {
    values.floats = layout_.area(layout_.step_tokens(), rows.stride * sizeof(float));
  }
  if (with_blocks && values.blocks.row_bytes == 0) {
    values.blocks = layout_.blocks(layout_.step_tokens(), values.floats.width());
  }
  return values;
}

Moves::Moves(MixerAreas& areas, std::span<const Move> moves) {
  for (const Move& move : moves) {
    moves_.push_back({move, areas.of(*move.from.rows).floats.from_column(move.from.column),
                      areas.of(*move.to.rows).floats.from_column(move.to.column)});
  }
}

void Moves::record(const Run& run) const {
  for (const auto& [move, source, target] : moves_) {
    const CopyArguments arguments{
        .source = run.recorder.at(source),
        .target = run.recorder.at(target),
        .source_stride = source.stride(),
        .target_stride = target.stride(),
        .source_step = static_cast<Word>(move.from.step),
        .target_step = static_cast<Word>(move.to.step),
        .width = static_cast<Word>(move.width),
    };
    run.recorder.dispatch({Shader::copy}, arguments, {static_cast<Word>(move.groups), run.rows});
  }
  run.recorder.barrier();
}

// Turns what one half of a mixer asks for into commands, with a barrier wherever one reads what
// another has written.
class MixerProgram::Translator final : public Projector {
 public:
  Translator(MixerAreas& areas, Half& half) : areas_(areas), half_(half) {}

  void project(const Activations& input, std::initializer_list<Projection> projections) override {
    for (const auto& [linear, output] : projections) {
      if (linear.weight == nullptr) continue;
      const Values source = read(input.floats, wants_quantized_input({linear}));
      add_product(weights().add(linear), source, write(output).floats, {});
    }
  }

  void project(const GroupedLinear& grouped, const Activations& input,
               const Rows& output) override {
    const Strides strides{static_cast<Word>(grouped.shape().input_stride),
                          static_cast<Word>(grouped.shape().output_stride)};
    const std::span<const Linear> all = grouped.linears();
    for (size_t first = 0, end = 0; first < all.size(); first = end) {
      while (end < all.size() && all[end].weight->format == all[first].weight->format) ++end;
      const Values source = read(input.floats, wants_quantized_input({all[first]}));
      add_product({weights().add(all.subspan(first, end - first))},
                  source.from_column(first * strides.input),
                  write(output).floats.from_column(first * strides.output), strides);
    }
  }

  void ready(const Linear& /*reader*/, const Activations& /*input*/) override {}

  void normalise(const Norm& norm, const Activations& values, int width) override {
    const Values& own = read(values.floats, false);
    half_.commands.emplace_back([&own, norm = weights().add(norm, width), width](const Run& run) {
      vulkan::normalise(run.recorder, run.rows, norm, own.floats, own, {width});
    });
    unsettled_.insert(&values.floats);
    unquantized_.erase(&values.floats);
  }

  bool any(FunctionRef<bool(const Place&)> /*test*/) override { return true; }

 private:
  Weights& weights() { return areas_.layout().weights(); }

  const Values& read(const Rows& rows, bool quantized) {
    const Values& values = areas_.of(rows, quantized);
    if (known_.insert(&rows).second) half_.inputs.push_back({&rows, &values});
    if (unsettled_.contains(&rows)) {
      half_.commands.emplace_back([](const Run& run) { run.recorder.barrier(); });
      unsettled_.clear();
    }
    if (quantized && unquantized_.erase(&rows) > 0) {
      half_.commands.emplace_back([&values](const Run& run) {
        quantize(run.recorder, run.rows, values);
        run.recorder.barrier();
      });
    }
    return values;
  }
  const Values& write(const Rows& rows) {
    const Values& values = areas_.of(rows);
    if (known_.insert(&rows).second) half_.outputs.push_back({&rows, &values});
    unsettled_.insert(&rows);
    unquantized_.insert(&rows);
    return values;
  }
  void add_product(DeviceLinear linear, Values source, Area target, Strides strides) {
    half_.commands.emplace_back([=](const Run& run) {
      vulkan::project(run.recorder, run.rows, linear, source, target, strides);
    });
  }

  MixerAreas& areas_;
  Half& half_;
  std::set<const Rows*> known_;
  std::set<const Rows*> unsettled_;
  std::set<const Rows*> unquantized_;
};

MixerProgram::MixerProgram(const Layout& layout, const Areas& areas, Mixer& mixer, MakeMix make_mix)
    : mixer_(mixer), areas_(layout) {
  areas_.bind(input_.floats, areas.input);
  areas_.bind(output_, {areas.output});
  Translator entering(areas_, entering_);
  mixer.enter(entering, input_);
  Translator leaving(areas_, leaving_);
  mixer.leave(leaving, output_);
  mix_ = make_mix(areas_);
  if (mix_) return;
  for (const Transfer& transfer : entering_.outputs) layout.pin(transfer.device->floats);
  for (const Transfer& transfer : leaving_.inputs) layout.pin(transfer.device->floats);
}

void MixerProgram::mix_on_cpu(const Run& run) const {
  Recorder& recorder = run.recorder;
  size_t bytes = 0;
  for (const Transfer& each : entering_.outputs) bytes += aligned(run.bytes(each.device->floats));
  for (const Transfer& each : leaving_.inputs) bytes += aligned(run.bytes(each.device->floats));
  recorder.make_room({bytes});
  recorder.barrier();
  std::vector<Rows> fetched;
  for (const Transfer& each : entering_.outputs) fetched.push_back(run.fetch(each.device->floats));
  std::vector<Staged> mixed;
  for (const Transfer& each : leaving_.inputs) {
    mixed.push_back(recorder.stage(run.bytes(each.device->floats)));
  }
  recorder.between([this, &run, fetched, mixed] {
    for (size_t index = 0; index < fetched.size(); ++index) {
      const auto [host, device] = entering_.outputs[index];
      copy_rows(run.pool(), run.rows, device->floats.width(), fetched[index], *host);
    }
    mixer_.mix(run.offer.compute, run.batch());
    for (size_t index = 0; index < mixed.size(); ++index) {
      const auto [host, device] = leaving_.inputs[index];
      copy_rows(run.pool(), run.rows, device->floats.width(), *host,
                mixed[index].as_rows_of(device->floats));
    }
  });
  for (size_t index = 0; index < mixed.size(); ++index) {
    recorder.copy(mixed[index], recorder.pointer(leaving_.inputs[index].device->floats));
  }
  recorder.barrier();
  for (const Transfer& each : leaving_.inputs) quantize(recorder, run.rows, *each.device);
}

void MixerProgram::record(const Run& run) {
  for (const auto& command : entering_.commands) command(run);
  if (mix_) {
    mix_->record(run);
  } else {
    mix_on_cpu(run);
  }
  run.recorder.barrier();
  for (const auto& command : leaving_.commands) command(run);
}

void MixerProgram::replay(const Run& run) {
  if (mix_) {
    mix_->replay(run);
  } else {
    mixer_.replay(run.offer.compute, run.batch());
  }
}

}  // namespace moe::vulkan
