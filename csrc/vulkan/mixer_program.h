// Any mixer: its projections, around a program that mixes. Where there is no such program for a
// device, the CPU mixes, in the middle of the submission.
#pragma once

#include <map>
#include <memory>

#include "layers/mixers/mixer.h"
#include "vulkan/program.h"

namespace moe::vulkan {

// The device's areas for a mixer's buffers, whose scratch must have been measured.
class MixerAreas {
 public:
  explicit MixerAreas(const Layout& layout) : layout_(layout) {}

  Layout& layout() { return layout_; }
  void bind(const Rows& rows, const Values& values) { areas_[&rows] = values; }
  // The result stays where it is, and gains blocks when something asks for them.
  const Values& of(const Rows& rows, bool with_blocks = false);

 private:
  Layout layout_;
  std::map<const Rows*, Values> areas_;
};

// The columns that a spec moves before its mixing.
class Moves {
 public:
  Moves(MixerAreas& areas, std::span<const Move> moves);

  // It ends with a barrier.
  void record(const Run& run) const;

 private:
  struct One {
    Move move;
    Area source;
    Area target;
  };

  std::vector<One> moves_;
};

class MixerProgram final : public BlockProgram {
 public:
  // Returns null to leave the mixing to the CPU. The program's `record` is called with the
  // projections still under way, and must write blocks too where an area has them.
  using MakeMix = FunctionRef<std::unique_ptr<BlockProgram>(MixerAreas&)>;

  MixerProgram(const Layout& layout, const Areas& areas, Mixer& mixer, MakeMix make_mix);

  void allocate(DeviceContext& context, StatePools& state) override {
    if (mix_) mix_->allocate(context, state);
  }
  void record(const Run& run) override;
  void replay(const Run& run) override;
  void decline(const Batch& batch) override {
    if (mix_) mix_->decline(batch);
  }

 private:
  class Translator;

  struct Transfer {
    const Rows* host;
    const Values* device;
  };
  struct Half {
    std::vector<std::function<void(const Run&)>> commands;
    // What it read without having written it, and what it wrote.
    std::vector<Transfer> inputs;
    std::vector<Transfer> outputs;
  };

  void mix_on_cpu(const Run& run) const;

  Mixer& mixer_;
  // These two stand for the block's input and output.
  Activations input_;
  Rows output_;
  MixerAreas areas_;
  Half entering_;
  Half leaving_;
  std::unique_ptr<BlockProgram> mix_;
};

}  // namespace moe::vulkan
