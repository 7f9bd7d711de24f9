// A program does one part of the network on a device: usually in one submission, never in more.
//
// It is made without a device, and lists what it needs. Given a station it records its commands,
// and once every program has, each takes its place in the network.
#pragma once

#include "layers/network/network.h"
#include "vulkan/operations.h"

namespace moe::vulkan {

class Program {
 public:
  virtual ~Program() = default;

  virtual void record(Station& station) = 0;
  virtual void take_over() noexcept = 0;
};

// The way into a sublayer and out of it. A plain norm is the device's to do.
class SublayerEnds {
 public:
  SublayerEnds(Inventory& inventory, Layout& layout, Sublayer& sublayer);

  Sublayer& sublayer() const { return sublayer_; }
  const Port& input() const { return input_; }
  const Port& output() const { return output_; }

  // Sends the counts and the input, and ends with a barrier.
  void record_entry(const Recorder& recorder) const;
  void record_exit(const Recorder& recorder) const;
  void put_input(Station& station, const Compute& compute, int rows,
                 const Workspace& workspace) const;

 private:
  Sublayer& sublayer_;
  int width_;
  DeviceNorm norm_;
  Port input_;
  Port output_;
};

class FeedForwardProgram final : public Program, SublayerOffload {
 public:
  FeedForwardProgram(Inventory& inventory, Sublayer& sublayer, const DenseFeedForward& block,
                     int sizes);

  void record(Station& station) override;
  void take_over() noexcept override { ends_.sublayer().offload_to(this); }

 private:
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) override;

  int most_rows_;
  int sizes_;
  Layout layout_;
  SublayerEnds ends_;
  FeedForwardStages stages_;
  Station* station_ = nullptr;
  Script script_;
};

// One matrix, for as many rows as the head gets.
class LinearProgram : public Program, public LinearOffload {
 public:
  LinearProgram(Inventory& inventory, const Matrix& matrix, int sizes);

  void record(Station& station) final;
  void take_over() noexcept override {}
  bool run(const Compute& compute, const Rows& input, int rows, const Rows& output) final;

 private:
  int columns_;
  int sizes_;
  DeviceLinear linear_;
  Layout layout_;
  Port input_;
  Port output_;
  Station* station_ = nullptr;
  Script script_;
};

class HeadProgram final : public LinearProgram {
 public:
  HeadProgram(Inventory& inventory, Network& network, int sizes)
      : LinearProgram(inventory, network.head(), sizes), network_(network) {}

  void take_over() noexcept override { network_.offload_head_to(this); }

 private:
  Network& network_;
};

}  // namespace moe::vulkan
