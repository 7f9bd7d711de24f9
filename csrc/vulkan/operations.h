// The dispatches that several programs share. None of them adds a barrier before or after itself.
#pragma once

#include "vulkan/command_buffers.h"

namespace moe::vulkan {

// The kernel that takes up to `tokens` in a workgroup: 1, 4 or kTileTokens.
struct Multiplier {
  Word tokens;

  // For this many tokens to each matrix.
  static Multiplier suited_to(Word rows) {
    return {rows == 1 ? 1 : rows <= MOE_MOST_FEW_ROWS ? 4 : kTileTokens};
  }
  // It fills in what the coding and the areas say. `grid.x` counts row groups.
  void dispatch(const Recorder& recorder, const Coding& coding, const Area& input,
                const Area& output, ProductArguments arguments, Grid grid) const;
};

// From one matrix of a stack to the next, in floats.
struct Steps {
  Word input = 0;
  Word output = 0;
};

void project(const Recorder& recorder, const DeviceLinear& linear, const Area& input,
             const Area& output, Steps steps = {});

// In place.
void normalise(const Recorder& recorder, const DeviceNorm& norm, const Area& values, int width);

// For the shaders that loop over rows.
inline Word row_workgroups(size_t rows) { return std::min<size_t>(rows, 1 << 14); }

// The inside of a feed-forward, for some rows.
class Hidden {
 public:
  Hidden(Layout& layout, size_t rows, const FeedForward& shapes, const kernels::Gating& gating);

  // Where the products go, and then what the last one reads.
  const Area& gates() const { return gates_; }
  const Area& ups() const { return ups_; }
  const Area& activated() const { return ups_; }

  void activate(const Recorder& recorder, Address count, size_t most_rows) const;

 private:
  kernels::Gating gating_;
  int width_;
  bool alternating_;
  Area gates_;
  Area ups_;
};

// A dense feed-forward, as three stages with a barrier due after each.
class FeedForwardStages {
 public:
  FeedForwardStages(Inventory& inventory, Layout& layout, const FeedForward& weights,
                    const kernels::Gating& gating);

  void widen(const Recorder& recorder, const Area& input) const;
  void activate(const Recorder& recorder) const;
  void narrow(const Recorder& recorder, const Area& output) const;

 private:
  DeviceLinear gate_, up_, down_;
  Hidden hidden_;
};

}  // namespace moe::vulkan
