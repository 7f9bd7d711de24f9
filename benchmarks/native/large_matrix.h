// A matrix of random weights, far larger than the caches, and the timing of its products.
#pragma once

#include "bandwidth.h"
#include "layers/operations/products.h"
#include "random_weights.h"

namespace moe::benchmarks {

class LargeMatrix {
 public:
  static constexpr int kColumns = 1024;
  static constexpr int kMostTokens = 128;

  LargeMatrix(const Compute& compute, const kernels::Format& format)
      : compute_(compute),
        groups_(static_cast<int>(kBytes / format.group_bytes(kColumns))),
        matrix_{&format, groups_ * kernels::kRowGroup, kColumns},
        memory_(matrix_.bytes()),
        scratch_(size_t{64} << 20) {
    tests::Random random(1);
    stored_ = tests::BlockPool(format, random).stored(static_cast<size_t>(weights()), random);
    scales_ = tests::random_scales(matrix_, random);
    tests::interleave(matrix_, stored_, scales_, memory_.data());

    Arena arena(scratch_.data());
    input_ = Activations(arena, kMostTokens, kColumns);
    outputs_ = Rows(arena, kMostTokens * compute.pool.size(), kernels::kRowGroup);
    staging_ = arena.take<uint8_t>(matrix_.group_bytes * compute.pool.size());
    for (int token = 0; token < kMostTokens; ++token) {
      std::copy_n(tests::normal_values(kColumns, 1, random).data(), kColumns, input_.floats[token]);
      compute.kernels.quantize(input_.floats[token], kColumns, input_.quantized(token));
    }
  }

  // Lays the same weights out for another instruction set. They stay in the same memory, since its
  // speed depends on where it lies.
  void lay_out_as(const kernels::Format& format) {
    matrix_.format = &format;
    tests::interleave(matrix_, stored_, scales_, memory_.data());
  }

  double bytes_per_weight() const { return static_cast<double>(matrix_.bytes()) / weights(); }

  double bandwidth() const {
    return benchmarks::bandwidth(compute_.pool, matrix_.data, matrix_.bytes(), 1);
  }

  // Billions of multiply-adds a second, in one product. With `in_file_order`, each group of rows is
  // interleaved as it is used.
  double rate(int tokens, bool in_file_order = false) const {
    const double seconds = seconds_of([&] {
      compute_.pool.run(groups_, [&](int group, int thread) {
        Matrix view = matrix_;
        view.data += group * matrix_.group_bytes;
        if (in_file_order) {
          const size_t row = static_cast<size_t>(group) * kernels::kRowGroup;
          uint8_t* staged = staging_ + thread * matrix_.group_bytes;
          view.data = staged;
          matrix_.format->interleave(
              {&stored_[row * matrix_.stored_row_bytes()], kernels::kRowGroup, kColumns,
               scales_.data() + row * matrix_.scales_per_row()},
              staged);
        }
        multiply_group(compute_, {&view}, 0, input_, {0, tokens}, outputs_[thread * kMostTokens],
                       outputs_.stride);
      });
    });
    return weights() * tokens / seconds / 1e9;
  }

 private:
  static constexpr size_t kBytes = size_t{160} << 20;

  double weights() const { return static_cast<double>(matrix_.rows) * kColumns; }

  Compute compute_;
  int groups_;
  Matrix matrix_;
  platform::Memory memory_;
  platform::Memory scratch_;
  std::vector<uint8_t> stored_;
  std::vector<float> scales_;
  Activations input_;
  Rows outputs_;
  uint8_t* staging_ = nullptr;
};

}  // namespace moe::benchmarks
