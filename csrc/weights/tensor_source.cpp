#include "weights/tensor_source.h"

#include <algorithm>

#include "support/error.h"

namespace moe {
namespace {

using kernels::kRowGroup;

bool has_scales(const moe_tensor& tensor) { return tensor.scales.format[0] != 0; }

Matrix checked(const TensorSource::Context& context, const moe_tensor& tensor, int rows,
               int columns) {
  for (const int file : {tensor.file, tensor.scales.file}) {
    require(file >= 0 && static_cast<size_t>(file) < context.files.size(),
            "a tensor names a file that the model does not have");
  }
  const auto fault = [&](moe_status status, const std::string& cause) {
    const std::string& path = context.files[tensor.file].path();
    return Error(status, path + ": tensor " + text_of(tensor.name) + " " + cause);
  };
  const std::string name = text_of(tensor.format);
  const kernels::Format* format = kernels::find_format(context.kernels, name, has_scales(tensor));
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

}  // namespace

TensorSource::TensorSource(const Context& context, const moe_tensor& tensor, int rows, int columns)
    : shape_(checked(context, tensor, rows, columns)), file_(tensor.file), offset_(tensor.offset) {
  if (has_scales(tensor)) scales_.emplace(tensor.scales, shape_);
}

TensorSource TensorSource::matrix(const Context& context, const moe_tensor& tensor, int rows,
                                  int columns) {
  return {context, tensor, rows, columns};
}

TensorSource TensorSource::vector(const Context& context, const moe_tensor& tensor, int length) {
  require(!has_scales(tensor), "a vector cannot have scales");
  TensorSource source(context, tensor, 1, length);
  source.is_vector_ = true;
  return source;
}

size_t TensorSource::group_bytes() const {
  return is_vector_ ? kernels::padded(shape_.columns) * sizeof(float) : shape_.group_bytes;
}

ByteRange TensorSource::range(int first_row, int rows) const {
  return {offset_ + first_row * shape_.stored_row_bytes(), rows * shape_.stored_row_bytes()};
}

int TensorSource::piece_rows(int first_row) const {
  const auto groups = static_cast<int>(kPieceBytes / range(0, kRowGroup).bytes);
  return std::min(std::max(groups, 1) * kRowGroup, shape_.rows - first_row);
}

void TensorSource::grow(Staging::Sizes& sizes) const {
  const size_t widened_bytes =
      is_vector_ ? shape_.group_bytes : kRowGroup * sizeof(float) * shape_.scales_per_row();
  sizes.piece_bytes = std::max(sizes.piece_bytes, range(0, piece_rows(0)).bytes);
  sizes.widened_bytes = std::max(sizes.widened_bytes, widened_bytes);
  if (scales_) sizes.scale_bytes = std::max(sizes.scale_bytes, scales_->most_bytes(piece_rows(0)));
}

void TensorSource::lay_out(const uint8_t* stored, int first_row, ModelFiles& files,
                           Staging& staging, FunctionRef<uint8_t*(int)> place) const {
  const kernels::Format& format = *shape_.format;
  if (is_vector_) {
    auto* values = reinterpret_cast<float*>(place(0));
    format.interleave({stored, 1, shape_.columns}, staging.widened);
    format.read_row(staging.widened, shape_.columns, 0, values);
    std::fill(values + shape_.columns, values + kernels::padded(shape_.columns), 0.0F);
    return;
  }
  const int rows = piece_rows(first_row);
  const ByteRange scale_range = scales_ ? scales_->range(first_row, rows) : ByteRange{};
  const uint8_t* stored_scales =
      scales_ ? files[scales_->file()].fetch(scale_range, staging.scales) : nullptr;
  auto* scales = reinterpret_cast<float*>(staging.widened);
  for (int done = 0; done < rows; done += kRowGroup) {
    const int row = first_row + done;
    const int count = std::min(kRowGroup, rows - done);
    if (scales_) {
      const uint64_t skipped = scales_->range(row, count).offset - scale_range.offset;
      scales_->widen(stored_scales + skipped, row, count, scales);
    }
    format.interleave({stored + done * shape_.stored_row_bytes(), count, shape_.columns, scales},
                      place(row / kRowGroup));
  }
}

}  // namespace moe
