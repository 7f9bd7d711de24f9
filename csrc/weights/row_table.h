// A matrix that stays on disk, and is read a row at a time.
//
// Rows are far smaller than a disk's blocks, and the same ones come up again and again. So they go
// through the page cache whatever the model's I/O mode, and the system does the reading ahead.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "weights/tensor_source.h"

namespace moe {

class RowTable {
 public:
  // The table is the concatenation of the rows of `shards`.
  RowTable(const TensorSource::Context& context, std::span<const moe_tensor> shards, int columns,
           int threads);

  int64_t rows() const { return first_rows_.back(); }
  uint64_t memory_bytes() const { return StagingSet::bytes(threads_, staging_sizes_); }
  uint64_t bytes_fetched() const;
  void open();

  // Starts to read a row, and does not wait.
  void expect(int64_t row);
  // Threads may read at once, each with its own `thread` number.
  void read(int64_t row, int thread, float* values);

 private:
  std::pair<const TensorSource*, int> locate(int64_t row) const;

  ModelFiles files_;  // handles of its own, numbered like the model's
  std::vector<bool> files_in_use_;
  std::vector<TensorSource> shards_;
  std::vector<int64_t> first_rows_{0};
  int threads_;
  Staging::Sizes staging_sizes_;
  std::optional<StagingSet> staging_;
};

}  // namespace moe
