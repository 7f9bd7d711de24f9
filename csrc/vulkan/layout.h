// Where programs keep their activations. A device runs one block at a time, so all blocks take
// their areas from the same bytes of its scratch buffer, after those that outlast a block.
#pragma once

#include <set>

#include "layers/operations/block.h"
#include "vulkan/weights.h"

namespace moe::vulkan {

// What a set of programs needs on a device.
struct Requirements {
  const Limits& limits;
  Weights weights{};
  std::set<Kernel> kernels{};  // large ones, which are worth compiling at load
  size_t scratch_bytes = 0;
  size_t pinned_bytes = 0;  // for what one layer sends and fetches
};

// Rows in the scratch.
struct Area {
  size_t offset = 0;
  size_t row_bytes = 0;

  Word stride() const { return row_bytes / sizeof(float); }
  // Without the gap between rows.
  int width() const { return static_cast<int>(stride() - Rows::stride_for(0)); }
  Area from_row(size_t row) const { return {offset + row * row_bytes, row_bytes}; }
  Area from_column(size_t column) const { return {offset + column * sizeof(float), row_bytes}; }
};

// The input of a product: floats, and the same rounded to int8 if anything may read them so.
struct Values {
  Area floats;
  Area blocks{};

  Values from_column(size_t column) const {
    return {floats.from_column(column),
            {blocks.offset + column / kernels::kRowGroup * kBlockBytes, blocks.row_bytes}};
  }
};

// A copy goes on from where the original is, and so overlaps what other copies take.
class Layout {
 public:
  explicit Layout(Requirements& requirements) : requirements_(&requirements) {}

  Weights& weights() const { return requirements_->weights; }
  const Limits& limits() const { return requirements_->limits; }
  size_t step_tokens() const { return limits().step_tokens; }
  Kernel compile(const Kernel& kernel) const {
    return *requirements_->kernels.insert(kernel).first;
  }

  Area area(size_t rows, size_t row_bytes) {
    const size_t offset = std::exchange(used_bytes_, used_bytes_ + aligned(rows * row_bytes));
    requirements_->scratch_bytes = std::max(requirements_->scratch_bytes, used_bytes_);
    return {offset, row_bytes};
  }
  // Rows are as far apart as on the host.
  Area floats(size_t rows, int width) {
    return area(rows, Rows::stride_for(width) * sizeof(float));
  }
  Area blocks(size_t rows, int width) {
    return area(rows, kernels::padded(width) / kernels::kRowGroup * kBlockBytes);
  }
  Values values(size_t rows, int width) { return {floats(rows, width), blocks(rows, width)}; }

  // Makes room in pinned memory for a copy to or from the device.
  void pin(size_t bytes) const { requirements_->pinned_bytes += aligned(bytes); }
  // The same, for a row of the area for each token.
  Area pin(const Area& area) const {
    pin(step_tokens() * area.row_bytes);
    return area;
  }

 private:
  Requirements* requirements_;
  size_t used_bytes_ = 0;
};

}  // namespace moe::vulkan
