#include "weights/row_table.h"

#include <algorithm>

namespace moe {

RowTable::RowTable(const TensorSource::Context& context, std::span<const moe_tensor> shards,
                   int columns, int threads)
    : files_in_use_(context.files.size()), threads_(threads) {
  for (const ModelFile& file : context.files) files_.emplace_back(file.path());
  for (const moe_tensor& shard : shards) {
    shards_.push_back(TensorSource::table(context, shard, columns));
    shards_.back().grow(staging_sizes_, 1);
    first_rows_.push_back(rows() + shard.rows);
    files_in_use_[shard.file] = true;
    files_in_use_[shard.scales.file] = true;
    files_in_use_[shard.factor.file] = true;
  }
}

void RowTable::open() {
  staging_.emplace(threads_, staging_sizes_);
  for (size_t file = 0; file < files_.size(); ++file) {
    if (files_in_use_[file]) files_[file].open(MOE_IO_BUFFERED, true);
  }
}

uint64_t RowTable::bytes_fetched() const {
  uint64_t bytes = 0;
  for (const ModelFile& file : files_) bytes += file.bytes_fetched();
  return bytes;
}

std::pair<const TensorSource*, int> RowTable::locate(int64_t row) const {
  const auto first = std::upper_bound(first_rows_.begin(), first_rows_.end(), row) - 1;
  return {&shards_[first - first_rows_.begin()], static_cast<int>(row - *first)};
}

void RowTable::expect(int64_t row) {
  const auto [shard, index] = locate(row);
  files_[shard->file()].expect(shard->range(index, 1));
}

void RowTable::read(int64_t row, int thread, float* values) {
  const auto [shard, index] = locate(row);
  shard->read_row(index, files_, (*staging_)[thread], values);
}

}  // namespace moe
