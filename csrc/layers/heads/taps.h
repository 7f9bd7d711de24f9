// Copies of the model's residual after some of its layers, which a draft head reads. They are kept
// after the streams in each row, so that they stay with the row when a pass pauses or drops others.
#pragma once

#include <algorithm>
#include <vector>

#include "layers/residual/connection.h"

namespace moe {

class Taps {
 public:
  Taps() = default;
  // The layer -1 stands for the embedding.
  Taps(const int32_t* layers, int count, const Limits& limits)
      : size_(limits.hidden_size), streams_(limits.streams) {
    const auto all = listed(layers, checked_count(count, "a head's taps"));
    layers_.assign(all.begin(), all.end());
    require(*std::min_element(all.begin(), all.end()) >= -1, "a head's tap is before the model");
  }

  int count() const { return static_cast<int>(layers_.size()); }
  int width() const { return count() * size_; }
  bool has(int layer) const { return std::count(layers_.begin(), layers_.end(), layer) > 0; }
  int last() const {
    return layers_.empty() ? 0 : *std::max_element(layers_.begin(), layers_.end());
  }

  // All of them side by side.
  Rows in(const Residual& residual) const { return residual.streams.from_column(streams_ * size_); }

  // Keeps the mean of the streams.
  void take(const Compute& compute, int rows, int layer, const Residual& residual) const {
    for (int index = 0; index < count(); ++index) {
      if (layers_[index] != layer) continue;
      compute.pool.for_rows(rows, [&](int row) {
        float* mean = in(residual)[row] + index * size_;
        std::fill_n(mean, size_, 0.0F);
        for (int stream = 0; stream < streams_; ++stream) {
          compute.kernels.add_scaled(mean, residual.streams[row] + stream * size_,
                                     1 / static_cast<float>(streams_), size_);
        }
      });
    }
  }

 private:
  int size_ = 0;
  int streams_ = 0;
  std::vector<int> layers_;
};

}  // namespace moe
