// The dispatches that several programs share. None of them adds a barrier before or after itself.
#pragma once

#include "vulkan/recorder.h"

namespace moe::vulkan {

// The kernel that takes up to `tokens` in a workgroup: 1, 4 or kTileTokens.
struct MatmulKernel {
  Word tokens;

  // Chooses the kernel for matrices that each get `rows` tokens.
  static MatmulKernel suited_to(Word rows) {
    return {rows == 1 ? 1 : rows <= MOE_MOST_FEW_ROWS ? 4 : kTileTokens};
  }
  Kernel kernel_for(const Encoding& encoding, bool has_integer_dots) const;
  // Completes `arguments` from the encoding and the areas. `grid.x` counts row groups, and
  // `input_step` floats.
  void dispatch(Recorder& recorder, const Encoding& encoding, const Values& input,
                const Area& output, ProductArguments arguments, Grid grid,
                Word input_step = 0) const;
};

// How many floats apart the inputs, and the outputs, of a stack's consecutive matrices are.
struct Strides {
  Word input = 0;
  Word output = 0;
};

void project(Recorder& recorder, Word rows, const DeviceLinear& linear, const Values& input,
             const Area& output, Strides strides = {});

// Equal parts of a row, each with a norm of its own.
struct NormGroups {
  int width;
  int count = 1;
  int weight_step = 0;
  Word mode = kNormOnly;
  Area gates{};
};

// The source may be the target.
void normalise(Recorder& recorder, Word rows, const DeviceNorm& norm, const Area& source,
               const Values& target, const NormGroups& groups);
// Brings the blocks up to date with the floats.
void quantize(Recorder& recorder, Word rows, const Values& values);

// For the shaders whose threads take four values of a row each.
inline Grid quad_grid(int width, Word rows) { return {parts_of(width, 4 * kQuadGroup), rows}; }

void copy_rows(ThreadPool& pool, Word rows, int width, const Rows& source, const Rows& target);

// The hidden activations of a feed-forward.
class Hidden {
 public:
  Hidden(Layout& layout, size_t rows, const FeedForward& shapes, const kernels::Gating& gating);

  // The gate and up projections write the first two. The down projection reads the third.
  const Area& gates() const { return gates_; }
  const Area& ups() const { return ups_.floats; }
  const Values& activated() const { return ups_; }

  // With `counts`, the device knows how many of the rows are in use.
  void activate(Recorder& recorder, Word rows, Address counts = 0) const;

 private:
  kernels::Gating gating_;
  int width_;
  bool gated_;
  bool alternating_;
  Area gates_;
  Values ups_;
};

// A dense feed-forward, as three stages with a barrier due after each.
class FeedForwardStages {
 public:
  FeedForwardStages(Layout& layout, const FeedForward& weights, const kernels::Gating& gating);

  void widen(Recorder& recorder, Word rows, const Values& input) const;
  void activate(Recorder& recorder, Word rows) const { hidden_.activate(recorder, rows); }
  void narrow(Recorder& recorder, Word rows, const Area& output) const;

 private:
  DeviceLinear gate_, up_, down_;
  Hidden hidden_;
};

}  // namespace moe::vulkan
