// The projections of any mixer, around the part that the CPU does. Both halves go in one
// submission, in which the second waits until the CPU has mixed.
#pragma once

#include <functional>

#include "layers/mixers/mixer.h"
#include "vulkan/program.h"

namespace moe::vulkan {

class MixerProgram final : public Program, public SublayerOffload {
 public:
  // The mixer's scratch must have been measured, which gives its rows their strides.
  MixerProgram(Inventory& inventory, Sublayer& sublayer, const Mixer& mixer, int sizes);

  void record(Station& station) override;
  void take_over() noexcept override { ends_.sublayer().offload_to(this); }
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

 private:
  class Translator;

  // Rows of the mixer's own that cross between the CPU and the device.
  struct Crossing {
    const Rows* rows;
    Port port;
  };
  struct Half {
    std::vector<std::function<void(const Recorder&)>> commands;
    std::vector<Crossing> crossings;
    Script script;
  };

  const Mixer& mixer_;
  int most_rows_;
  int sizes_;
  Layout layout_;
  SublayerEnds ends_;
  Half entering_;
  Half leaving_;
  Station* station_ = nullptr;
};

}  // namespace moe::vulkan
