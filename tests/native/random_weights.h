// Random matrices of any format, made with no knowledge of its layout.
#pragma once

#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "platform/memory.h"
#include "support/error.h"
#include "weights/matrix.h"

namespace moe::tests {

using Random = std::mt19937_64;

inline std::vector<float> normal_values(size_t count, float deviation, Random& random) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// Blocks of random bytes, of which those are kept whose weights are about 1 in size.
class BlockPool {
 public:
  BlockPool(const kernels::Format& format, Random& random)
      : block_bytes_(format.block_bytes), block_weights_(format.block_weights) {
    std::vector<uint8_t> block(block_bytes_);
    std::vector<uint8_t> group(format.group_bytes(format.block_weights));
    std::vector<float> values(block_weights_);
    const std::vector<float> scales(format.block_weights, 1);
    for (size_t tries = 0; bytes_.size() < kBlocks * block_bytes_; ++tries) {
      require(tries < 2000 * kBlocks, "a decoder gives no weights of a usual size");
      for (uint8_t& byte : block) byte = static_cast<uint8_t>(random());
      format.interleave({block.data(), 1, format.block_weights, scales.data()}, group.data());
      format.read_row(group.data(), format.block_weights, 0, values.data());
      double power = 0;
      for (const double value : values) power += value * value / format.block_weights;
      if (format.scale_columns != 0 ? std::isfinite(power) : power > 0.25 && power < 4) {
        bytes_.insert(bytes_.end(), block.begin(), block.end());
      }
    }
  }

  std::vector<uint8_t> stored(size_t weights, Random& random) const {
    std::vector<uint8_t> bytes(weights / block_weights_ * block_bytes_);
    for (size_t at = 0; at < bytes.size(); at += block_bytes_) {
      std::copy_n(&bytes_[random() % kBlocks * block_bytes_], block_bytes_, &bytes[at]);
    }
    return bytes;
  }

 private:
  static constexpr size_t kBlocks = 509;
  size_t block_bytes_;
  size_t block_weights_;
  std::vector<uint8_t> bytes_;
};

// Powers of two, which every scaled format can hold.
inline std::vector<float> random_scales(const Matrix& matrix, Random& random) {
  std::vector<float> scales(static_cast<size_t>(matrix.rows) * matrix.scales_per_row());
  for (float& scale : scales) scale = std::ldexp(1.0F, -static_cast<int>(random() % 4));
  return scales;
}

// Lays the stored rows out at `memory`, and points the matrix at them.
inline void interleave(Matrix& matrix, const std::vector<uint8_t>& stored,
                       const std::vector<float>& scales, uint8_t* memory) {
  matrix.data = memory;
  for (int row = 0; row < matrix.rows; row += kernels::kRowGroup) {
    matrix.format->interleave({stored.data() + row * matrix.stored_row_bytes(),
                               std::min(kernels::kRowGroup, matrix.rows - row), matrix.columns,
                               scales.data() + row * matrix.scales_per_row()},
                              memory + matrix.offset_of(row));
  }
}

}  // namespace moe::tests
