// Where a program keeps its activations. A device runs one program at a time, so all programs share
// one scratch buffer on the device and one pinned staging buffer on the host, each from its first
// byte.
#pragma once

#include "layers/operations/block.h"
#include "vulkan/weights.h"

namespace moe::vulkan {

// The weights and the memory that a set of programs needs on a device.
struct Requirements {
  const Limits& limits;
  Weights weights{};
  size_t scratch_bytes = 0;
  size_t pinned_bytes = 0;
};

// Rows in the scratch.
struct Area {
  size_t offset = 0;
  size_t row_bytes = 0;

  Word stride() const { return row_bytes / sizeof(float); }
  Area from_column(size_t column) const { return {offset + column * sizeof(float), row_bytes}; }
};

// An area with a staging copy in pinned memory. Shaders reread their inputs often, so they read the
// device's copy and never the host's.
struct StagedArea : Area {
  size_t pinned_offset = 0;
};

// A command buffer is recorded for its largest batch. Shaders read the actual sizes from here.
struct Counts {
  Word rows;
  Word slots = 0;
  Word tasks = 0;  // of attention, or a mixture's tiles
  Word done = 0;   // set by the last command of a command buffer
};

class Layout {
 public:
  static constexpr StagedArea kCounts{{0, sizeof(Counts)}, 0};

  explicit Layout(Requirements& requirements) : requirements_(requirements) {
    staged_area(1, sizeof(Counts));
  }

  Area area(size_t rows, size_t row_bytes) {
    return {take(scratch_bytes_, requirements_.scratch_bytes, rows * row_bytes), row_bytes};
  }
  StagedArea staged_area(size_t rows, size_t row_bytes) {
    return with_staging(area(rows, row_bytes), rows);
  }
  StagedArea with_staging(const Area& area, size_t rows) {
    return {area, take(pinned_bytes_, requirements_.pinned_bytes, rows * area.row_bytes)};
  }

  // Rows are as far apart as on the host.
  static size_t row_bytes(int width) { return Rows::stride_for(width) * sizeof(float); }

 private:
  static size_t take(size_t& used, size_t& most, size_t bytes) {
    const size_t offset = std::exchange(used, used + aligned(bytes));
    most = std::max(most, used);
    return offset;
  }

  Requirements& requirements_;
  size_t scratch_bytes_ = 0;
  size_t pinned_bytes_ = 0;
};

}  // namespace moe::vulkan
