// DFlash 2's convolutions around a sublayer. Each mixes a row of a block of drafts with the rows
// just before it, by weights that depend on the row.
#pragma once

#include "layers/operations/products.h"
#include "layers/residual/sublayer.h"

namespace moe {

class BlockConvolution {
 public:
  BlockConvolution(const moe_block_convolution& description, const Parts& parts)
      : size_(parts.limits.hidden_size),
        taps_(description.taps),
        group_size_(description.group_size) {
    require(
        taps_ >= 1 && taps_ <= MOE_MAX_DRAFT_TOKENS && group_size_ >= 1 && size_ % group_size_ == 0,
        "a head's convolution has 1 to 32 taps, and groups that divide the hidden size");
    base_ = parts.weights.add_vector(description.base, 2 * taps_ * size_);
    projection_ = parts.weights.add_linear(description.projection, width(), size_);
  }

  // Of the rows that `run` needs as scratch, which the sublayer's block must not share.
  int width() const { return 2 * taps_ * (size_ / group_size_); }

  void run(const Compute& compute, const Batch& batch, const Workspace& workspace,
           const Sublayer& sublayer, const Rows& scratch) const {
    const Activations& input = workspace.input;
    sublayer.read(compute, batch.rows(), workspace, wants_quantized_input({projection_}));
    project(compute, input, {0, batch.rows()}, {{projection_, scratch}});
    convolve(compute, batch, 0, scratch, input.floats);
    compute.pool.for_rows(batch.rows(), [&](int row) {
      compute.kernels.quantize(input.floats[row], size_, input.quantized(row));
    });
    sublayer.block().run(compute, batch, input, workspace.output);
    convolve(compute, batch, 1, scratch, workspace.output);
    sublayer.write(compute, batch.rows(), workspace);
  }

 private:
  // In place, and so from each block's last row to its first. Side 0 is the input's.
  void convolve(const Compute& compute, const Batch& batch, int side, const Rows& dynamic,
                const Rows& values) const {
    const int groups = size_ / group_size_;
    compute.pool.for_rows(static_cast<int>(batch.segments.size()), [&](int index) {
      const Segment& segment = batch.segments[index];
      for (int row = segment.first_row + segment.rows - 1; row >= segment.first_row; --row) {
        for (int tap = 0; tap < taps_ && row - tap >= segment.first_row; ++tap) {
          const int which = side * taps_ + tap;
          add_tap(base_->values + which * size_, dynamic[row] + which * groups, values[row - tap],
                  values[row]);
        }
      }
    });
  }

  // The first tap, which reads the row itself, replaces it.
  void add_tap(const float* base, const float* dynamic, const float* source, float* row) const {
    const bool is_first = source == row;
    for (int first = 0; first < size_; first += group_size_) {
      const float shift = *dynamic++;
      for (int i = first; i < first + group_size_; ++i) {
        row[i] = (is_first ? 0 : row[i]) + (base[i] + shift) * source[i];
      }
    }
  }

  int size_;
  int taps_;
  int group_size_;
  const Vector* base_ = nullptr;
  Linear projection_;
};

}  // namespace moe
