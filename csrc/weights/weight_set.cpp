#include "weights/weight_set.h"

#include <atomic>

#include "support/error.h"
#include "support/floats.h"

namespace moe {
namespace {

// Zero times anything that is not finite is NaN, so this works for every format. `zeros` is a row
// of inputs in either form.
bool is_finite(const WeightSet::Item& item, const uint8_t* zeros) {
  const Matrix& matrix = item.matrix;
  if (item.source.is_vector()) return all_finite(item.vector.values, matrix.columns);
  for (int row = 0; row < matrix.rows; row += kernels::kRowGroup) {
    alignas(64) float sums[kernels::kRowGroup];
    matrix.format->multiply({matrix.group_of(row), matrix.columns, zeros, 0, nullptr, 1, sums, 0});
    if (!all_finite(sums, kernels::kRowGroup)) return false;
  }
  return true;
}

}  // namespace

const WeightSet::Item& WeightSet::add(const TensorSource& source) {
  items_.push_back({source, source.shape(), {}, memory_bytes_});
  memory_bytes_ += source.memory_bytes();
  file_bytes_ += source.stored_bytes();
  source.grow(staging_sizes_, source.piece_rows(0));
  return items_.back();
}

const WeightSet::Item& WeightSet::add_watched(const TensorSource& source,
                                              const moe_tensor& tensor) {
  const Item& item = add(source);
  if (damage_ != nullptr) watched_.push_back({&item, tensor, damage_});
  return item;
}

const Matrix* WeightSet::add_matrix(const moe_tensor& tensor, int rows, int columns) {
  const auto source = TensorSource::matrix(context_, tensor, rows, columns);
  const Matrix*& known =
      known_[{tensor.file, tensor.offset, tensor.scales.file, tensor.scales.offset,
              tensor.factor.offset, source.shape().format, rows, columns, tensor.transposed}];
  if (known == nullptr) known = &add_watched(source, tensor).matrix;
  return known;
}

const Vector* WeightSet::add_vector(const moe_tensor& tensor, int length, Finish finish) {
  const Item& item = add_watched(TensorSource::vector(context_, tensor, length), tensor);
  if (finish) finishes_.emplace_back(&item, std::move(finish));
  return &item.vector;
}

const Vector* WeightSet::add_any_vector(const moe_tensor& tensor, int length) {
  return is_present(tensor) ? add_vector(tensor, length) : nullptr;
}

Norm WeightSet::add_norm(const moe_norm& norm, int width) {
  const auto finish = [offset = norm.offset, scale = norm.scale](std::span<float> values) {
    for (float& value : values) value = (value + offset) * scale;
  };
  return {add_vector(norm.weight, width, finish), norm.epsilon};
}

Linear WeightSet::add_linear(const moe_linear& linear, int rows, int columns) {
  const Matrix* weight = add_matrix(linear.weight, rows, columns);
  return {weight, add_any_vector(linear.bias, rows)};
}

FeedForward WeightSet::add_feed_forward(const moe_feed_forward& block, int hidden_size) {
  const Linear down = add_linear(block.down, hidden_size, block.width);
  if (!is_present(block.gate.weight)) {
    return {{}, add_linear(block.up, block.width, hidden_size), down};
  }
  if (!is_present(block.up.weight)) {
    return {add_linear(block.gate, 2 * block.width, hidden_size), {}, down};
  }
  return {add_linear(block.gate, block.width, hidden_size),
          add_linear(block.up, block.width, hidden_size), down};
}

const Integers* WeightSet::add_integers(const moe_integers& integers, size_t count,
                                        Integers::Check check, std::string rule) {
  const Integers& added =
      integers_.emplace_back(integers, context_.files, count, std::move(check), std::move(rule));
  other_bytes_ += added.memory_bytes();
  file_bytes_ += added.file_bytes();
  return &added;
}

RowTable* WeightSet::add_row_table(std::span<const moe_tensor> shards, int columns, int threads) {
  RowTable& table = row_tables_.emplace_back(context_, shards, columns, threads);
  other_bytes_ += table.memory_bytes();
  return &table;
}

uint64_t WeightSet::table_bytes_fetched() const {
  uint64_t bytes = 0;
  for (const RowTable& table : row_tables_) bytes += table.bytes_fetched();
  return bytes;
}

std::vector<WeightSet::Piece> WeightSet::assign_memory() {
  const uint8_t* base = memory_.emplace(memory_bytes_).data();
  std::vector<Piece> pieces;
  for (Item& item : items_) {
    item.matrix.data = base + item.memory_offset;
    item.vector.values = reinterpret_cast<const float*>(item.matrix.data);
    for (int row = 0; row < item.source.stored_rows(); row += item.source.piece_rows(row)) {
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

void WeightSet::find_damage(ThreadPool& pool, FunctionRef<bool()> go_on) const {
  int widest = 0;
  for (const Watched& one : watched_) widest = std::max(widest, one.item->matrix.columns);
  const std::vector<kernels::QuantizedBlock> zeros(kernels::padded(widest) * sizeof(float) /
                                                   sizeof(kernels::QuantizedBlock));
  std::vector<uint8_t> damaged(watched_.size());
  pool.run(static_cast<int>(watched_.size()), [&](int index, int /*thread*/) {
    const auto* inputs = reinterpret_cast<const uint8_t*>(zeros.data());
    if (go_on() && !is_finite(*watched_[index].item, inputs)) damaged[index] = 1;
  });
  for (size_t index = 0; index < watched_.size(); ++index) {
    const Watched& one = watched_[index];
    if (damaged[index] == 0 || *one.damage) continue;
    *one.damage = std::make_exception_ptr(
        tensor_fault(context_.files, one.tensor, MOE_NOT_FINITE,
                     "has a value that is not finite; download the file again"));
  }
}

void WeightSet::load(int threads, FunctionRef<bool(uint64_t)> on_read) {
  for (Integers& integers : integers_) integers.load(context_.files);
  for (RowTable& table : row_tables_) table.open();
  const std::vector<Piece> pieces = assign_memory();
  // Their buffers are outside the budget, and more would not make a disk faster.
  constexpr int kMostThreads = 16;
  threads = std::min(threads, kMostThreads);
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
  if (!stopped) find_damage(pool, [&] { return on_read(0); });
  require(!stopped && on_read(0), "the load was abandoned");
  for (const auto& [item, finish] : finishes_) {
    auto* values = reinterpret_cast<float*>(memory_->data() + item->memory_offset);
    finish({values, static_cast<size_t>(item->matrix.columns)});
  }
}

}  // namespace moe
