#include "weights/weight_set.h"

#include <atomic>

#include "support/error.h"
#include "support/thread_pool.h"

namespace moe {

const WeightSet::Item& WeightSet::add(const TensorSource& source) {
  items_.push_back({source, source.shape(), {}, memory_bytes_});
  memory_bytes_ += source.memory_bytes();
  file_bytes_ += source.stored_bytes();
  source.grow(staging_sizes_);
  return items_.back();
}

const Matrix* WeightSet::add_matrix(const moe_tensor& tensor, int rows, int columns) {
  const auto source = TensorSource::matrix(context_, tensor, rows, columns);
  const Matrix*& known = known_[{tensor.file, tensor.offset, tensor.scales.file,
                                 tensor.scales.offset, source.shape().format, rows, columns}];
  if (known == nullptr) known = &add(source).matrix;
  return known;
}

const Vector* WeightSet::add_vector(const moe_tensor& tensor, int length) {
  return &add(TensorSource::vector(context_, tensor, length)).vector;
}

Linear WeightSet::add_linear(const moe_linear& linear, int rows, int columns) {
  const Matrix* weight = add_matrix(linear.weight, rows, columns);
  return {weight, is_present(linear.bias) ? add_vector(linear.bias, rows) : nullptr};
}

FeedForward WeightSet::add_feed_forward(const moe_feed_forward& block, int hidden_size) {
  const int width = block.gate.weight.rows;
  return {add_linear(block.gate, width, hidden_size), add_linear(block.up, width, hidden_size),
          add_linear(block.down, hidden_size, width)};
}

std::vector<WeightSet::Piece> WeightSet::assign_memory() {
  const uint8_t* base = memory_.emplace(memory_bytes_).data();
  std::vector<Piece> pieces;
  for (Item& item : items_) {
    item.matrix.data = base + item.memory_offset;
    item.vector.values = reinterpret_cast<const float*>(item.matrix.data);
    for (int row = 0; row < item.matrix.rows; row += item.source.piece_rows(row)) {
      pieces.push_back({&item, row});
    }
  }
  return pieces;
}

size_t WeightSet::read(const Piece& piece, Staging& staging) const {
  const TensorSource& source = piece.item->source;
  const ByteRange range = source.range(piece.first_row, source.piece_rows(piece.first_row));
  uint8_t* target = memory_->data() + piece.item->memory_offset;
  source.lay_out(context_.files[source.file()].fetch(range, staging.piece), piece.first_row,
                 context_.files, staging,
                 [&](int group) { return target + group * source.group_bytes(); });
  return range.bytes;
}

void WeightSet::load(int threads, FunctionRef<bool(uint64_t)> on_read) {
  const std::vector<Piece> pieces = assign_memory();
  StagingSet staging(threads, staging_sizes_);
  ThreadPool pool(threads);
  std::atomic<bool> stopped = false;
  std::exception_ptr failure;
  pool.run(static_cast<int>(pieces.size()), [&](int index, int thread) {
    if (stopped) return;
    try {
      if (!on_read(read(pieces[index], staging[thread]))) stopped = true;
    } catch (...) {
      if (!stopped.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
  require(!stopped, "the load was abandoned");
}

}  // namespace moe
