// A program does one part of the network on a device: usually in one submission, never in more.
//
// A program is constructed without a device, and adds what it needs to the Requirements. `record`
// then builds its command buffers. Once all programs are recorded, `install` makes the network call
// them.
#pragma once

#include "layers/network/network.h"
#include "vulkan/operations.h"

namespace moe::vulkan {

class Program {
 public:
  virtual ~Program() = default;

  virtual void record(DeviceContext& context) = 0;
  virtual void install() noexcept = 0;
};

// Copies a sublayer's input to the device, and its output back. If the input needs only a plain
// norm, the device applies it.
class SublayerIo {
 public:
  SublayerIo(Requirements& requirements, Layout& layout, Sublayer& sublayer);

  Sublayer& sublayer() const { return sublayer_; }
  const StagedArea& input() const { return input_; }
  const StagedArea& output() const { return output_; }

  // Sends the counts and the input, and ends with a barrier.
  void record_entry(const Recorder& recorder) const;
  void record_exit(const Recorder& recorder) const;
  void put_input(DeviceContext& context, const Compute& compute, int rows,
                 const Workspace& workspace) const;

 private:
  Sublayer& sublayer_;
  int width_;
  DeviceNorm norm_;
  StagedArea input_;
  StagedArea output_;
};

class FeedForwardProgram final : public Program, SublayerOffload {
 public:
  FeedForwardProgram(Requirements& requirements, Sublayer& sublayer, const DenseFeedForward& block,
                     int sizes);

  void record(DeviceContext& context) override;
  void install() noexcept override { io_.sublayer().offload_to(this); }

 private:
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

  int most_rows_;
  int sizes_;
  Layout layout_;
  SublayerIo io_;
  FeedForwardStages stages_;
  DeviceContext* context_ = nullptr;
  CommandBuffers command_buffers_;
};

// Multiplies by one matrix, for up to Network::kLogitRows rows.
class LinearProgram : public Program, public LinearOffload {
 public:
  LinearProgram(Requirements& requirements, const Matrix& matrix, int sizes);

  void record(DeviceContext& context) final;
  void install() noexcept override {}
  bool run(const Compute& compute, const Rows& input, int rows, const Rows& output) final;

 private:
  int columns_;
  int sizes_;
  DeviceLinear linear_;
  Layout layout_;
  StagedArea input_;
  StagedArea output_;
  DeviceContext* context_ = nullptr;
  CommandBuffers command_buffers_;
};

class HeadProgram final : public LinearProgram {
 public:
  HeadProgram(Requirements& requirements, Network& network, int sizes)
      : LinearProgram(requirements, network.head(), sizes), network_(network) {}

  void install() noexcept override { network_.offload_head_to(this); }

 private:
  Network& network_;
};

}  // namespace moe::vulkan
