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
  MixerProgram(Requirements& requirements, Sublayer& sublayer, const Mixer& mixer, int sizes);

  void record(DeviceContext& context) override;
  void install() noexcept override { io_.sublayer().offload_to(this); }
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

 private:
  class Translator;

  // Rows of the mixer's scratch that are copied to or from the device.
  struct Transfer {
    const Rows* rows;
    StagedArea staged;
  };
  struct Half {
    std::vector<std::function<void(const Recorder&)>> commands;
    std::vector<Transfer> transfers;
    CommandBuffers command_buffers;
  };

  const Mixer& mixer_;
  int most_rows_;
  int sizes_;
  Layout layout_;
  SublayerIo io_;
  Half entering_;
  Half leaving_;
  DeviceContext* context_ = nullptr;
};

}  // namespace moe::vulkan
