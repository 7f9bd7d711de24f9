// Where a program keeps its activations. A device runs one program at a time, so each of them
// starts again at the first byte of the device's scratch, and of the pinned memory beside it.
#pragma once

#include "layers/operations/block.h"
#include "vulkan/weights.h"

namespace moe::vulkan {

// All that some programs will need of a device.
struct Inventory {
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

// An area with a twin in pinned memory. Shaders reread their inputs often, so never across the bus.
struct Port : Area {
  size_t pinned_offset = 0;
};

// A command buffer is recorded for the most that it may get. These say what there is.
struct Counts {
  Word rows;
  Word slots = 0;
  Word tasks = 0;  // of attention, or a mixture's tiles
  Word done = 0;   // set by a script's last command
};

class Layout {
 public:
  static constexpr Port kCounts{{0, sizeof(Counts)}, 0};

  explicit Layout(Inventory& inventory) : inventory_(inventory) { port(1, sizeof(Counts)); }

  Area area(size_t rows, size_t row_bytes) {
    return {take(scratch_bytes_, inventory_.scratch_bytes, rows * row_bytes), row_bytes};
  }
  Port port(size_t rows, size_t row_bytes) { return with_twin(area(rows, row_bytes), rows); }
  Port with_twin(const Area& area, size_t rows) {
    return {area, take(pinned_bytes_, inventory_.pinned_bytes, rows * area.row_bytes)};
  }

  // Rows are as far apart as on the host.
  static size_t row_bytes(int width) { return Rows::stride_for(width) * sizeof(float); }

 private:
  static size_t take(size_t& used, size_t& most, size_t bytes) {
    const size_t offset = std::exchange(used, used + aligned(bytes));
    most = std::max(most, used);
    return offset;
  }

  Inventory& inventory_;
  size_t scratch_bytes_ = 0;
  size_t pinned_bytes_ = 0;
};

}  // namespace moe::vulkan
