#include "weights/weight_set.h"

#include <algorithm>
#include <atomic>

#include "support/error.h"
#include "support/thread_pool.h"

namespace moe {
namespace {

// A piece is still in L2 when it is interleaved.
constexpr size_t kPieceBytes = size_t{512} << 10;

}  // namespace

WeightSet::WeightSet(const kernels::Kernels& kernels, std::vector<std::string> paths)
    : kernels_(kernels), paths_(std::move(paths)) {}

Matrix WeightSet::check(const moe_tensor& tensor, int rows, int columns) const {
  for (const int file : {tensor.file, tensor.scales.file}) {
    require(file >= 0 && static_cast<size_t>(file) < paths_.size(),
            "a tensor names a file that the model does not have");
  }
  const auto fault = [&](moe_status status, const std::string& cause) {
    return Error(status, paths_[tensor.file] + ": tensor " + text_of(tensor.name) + " " + cause);
  };
  const std::string name = text_of(tensor.format);
  const kernels::Format* format = kernels::find_format(kernels_, name, has_scales(tensor));
  if (format == nullptr) {
    throw fault(MOE_UNSUPPORTED, "is stored as " + name +
                                     ", for which there is no kernel; choose another quantization");
  }
  if (tensor.rows != rows || tensor.columns != columns || std::min(rows, columns) < 1 ||
      std::max(rows, columns) > kLargestDimension) {
    throw fault(MOE_BAD_FILE, "has a shape that does not fit the model");
  }
  const Matrix matrix{format, rows, columns};
  if (columns % format->block_weights != 0) {
    throw fault(MOE_UNSUPPORTED, "has rows that are not whole blocks of " + name);
  }
  if (tensor.bytes != matrix.stored_row_bytes() * rows ||
      tensor.offset > INT64_MAX - tensor.bytes) {
    throw fault(MOE_BAD_FILE, "has a byte range that does not fit its shape");
  }
  return matrix;
}

WeightSet::Item& WeightSet::add(const moe_tensor& tensor, const Matrix& matrix,
                                size_t memory_bytes) {
  std::optional<Scales> scales;
  if (has_scales(tensor)) scales.emplace(tensor.scales, matrix);
  items_.push_back({matrix, std::nullopt, scales, tensor.file, tensor.offset, memory_bytes_});
  memory_bytes_ += (memory_bytes + 63) / 64 * 64;
  file_bytes_ += tensor.bytes;
  return items_.back();
}

const Matrix* WeightSet::add_matrix(const moe_tensor& tensor, int rows, int columns) {
  const Matrix matrix = check(tensor, rows, columns);
  const Matrix*& known =
      known_[{tensor.file, tensor.offset, tensor.scales.offset, matrix.format, rows, columns}];
  if (known == nullptr) known = &add(tensor, matrix, matrix.bytes()).matrix;
  return known;
}

const Vector* WeightSet::add_vector(const moe_tensor& tensor, int length) {
  const Matrix row = check(tensor, 1, length);
  return &add(tensor, row, kernels::padded(length) * sizeof(float)).vector.emplace();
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
    if (item.vector) item.vector->values = reinterpret_cast<const float*>(item.matrix.data);
    const int step =
        kernels::padded(1 + static_cast<int>(kPieceBytes / item.matrix.stored_row_bytes()));
    for (int row = 0; row < item.matrix.rows; row += step) {
      pieces.push_back({&item, row, std::min(step, item.matrix.rows - row)});
    }
  }
  return pieces;
}

void WeightSet::read(const Piece& piece, const Files& files, Staging& staging) const {
  const Item& item = *piece.item;
  const Matrix& matrix = item.matrix;
  const size_t row_bytes = matrix.stored_row_bytes();
  const size_t bytes = piece.rows * row_bytes;
  staging.bytes.resize(std::max(staging.bytes.size(), bytes));
  files[item.file].read(item.file_offset + piece.first_row * row_bytes, bytes,
                        staging.bytes.data());
  if (item.scales) {
    item.scales->read(files[item.scales->file()], piece.first_row, piece.rows, staging.scales);
  }
  const auto rows_from = [&](int row) {
    return kernels::Stored{staging.bytes.data() + row * row_bytes,
                           std::min(kernels::kRowGroup, piece.rows - row), matrix.columns,
                           staging.scales.data() + row * matrix.scales_per_row()};
  };

  uint8_t* target = memory_->data() + item.memory_offset;
  if (item.vector) {
    std::vector<uint8_t> group(matrix.group_bytes);
    matrix.format->interleave(rows_from(0), group.data());
    matrix.format->read_row(group.data(), matrix.columns, 0, reinterpret_cast<float*>(target));
    return;
  }
  for (int row = 0; row < piece.rows; row += kernels::kRowGroup) {
    matrix.format->interleave(rows_from(row), target + matrix.offset_of(piece.first_row + row));
  }
}

void WeightSet::load(int threads, FunctionRef<bool(uint64_t)> on_read) {
  Files files;
  for (const std::string& path : paths_) files.emplace_back(path);
  const std::vector<Piece> pieces = assign_memory();

  ThreadPool pool(threads);
  std::vector<Staging> staging(threads);
  std::atomic<bool> stopped = false;
  std::exception_ptr failure;
  pool.run(static_cast<int>(pieces.size()), [&](int index, int thread) {
    if (stopped) return;
    const Piece& piece = pieces[index];
    try {
      read(piece, files, staging[thread]);
      if (!on_read(piece.rows * piece.item->matrix.stored_row_bytes())) stopped = true;
    } catch (...) {
      if (!stopped.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
  require(!stopped, "the load was abandoned");
}

}  // namespace moe
