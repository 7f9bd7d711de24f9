// The dispatches that several programs share. None of them adds a barrier before or after itself.
#pragma once

#include "vulkan/command_buffers.h"

namespace moe::vulkan {

// The kernel that takes up to `tokens` in a workgroup: 1, 4 or kTileTokens.
struct MatmulKernel {
  Word tokens;

  // Chooses the kernel for matrices that each get `rows` tokens.
  static MatmulKernel suited_to(Word rows) {
    return {rows == 1 ? 1 : rows <= MOE_MOST_FEW_ROWS ? 4 : kTileTokens};
  }
  // Completes `arguments` from the encoding and the areas. `grid.x` counts row groups.
  void dispatch(const Recorder& recorder, const Encoding& encoding, const Area& input,
                const Area& output, ProductArguments arguments, Grid grid) const;
};

// How many floats apart the inputs, and the outputs, of a stack's consecutive matrices are.
struct Strides {
  Word input = 0;
  Word output = 0;
};

void project(const Recorder& recorder, const DeviceLinear& linear, const Area& input,
             const Area& output, Strides strides = {});

// Applies the RMS norm in place.
void normalise(const Recorder& recorder, const DeviceNorm& norm, const Area& values, int width);

// For the shaders that loop over rows.
inline Word row_workgroups(size_t rows) { return std::min<size_t>(rows, 1 << 14); }

// The hidden activations of a feed-forward.
class Hidden {
 public:
  Hidden(Layout& layout, size_t rows, const FeedForward& shapes, const kernels::Gating& gating);

  // The gate and up projections write the first two areas. The down projection reads the third.
  const Area& gates() const { return gates_; }
  const Area& ups() const { return ups_; }
  const Area& activated() const { return ups_; }

  void activate(const Recorder& recorder, Address count, size_t most_rows) const;

 private:
  kernels::Gating gating_;
  int width_;
  bool gated_;
  bool alternating_;
  Area gates_;
  Area ups_;
};

// A dense feed-forward, as three stages with a barrier due after each.
class FeedForwardStages {
 public:
  FeedForwardStages(Requirements& requirements, Layout& layout, const FeedForward& weights,
                    const kernels::Gating& gating);

  void widen(const Recorder& recorder, const Area& input) const;
  void activate(const Recorder& recorder) const;
  void narrow(const Recorder& recorder, const Area& output) const;

 private:
  DeviceLinear gate_, up_, down_;
  Hidden hidden_;
};

}  // namespace moe::vulkan
