#include "weights/tensor_source.h"

#include <algorithm>

namespace moe {
namespace {

using kernels::kRowGroup;

// A vector is widened this many values at a time: whole blocks of every format.
constexpr int kVectorRun = 256;

bool has_scales(const moe_tensor& tensor) { return tensor.scales.format[0] != 0; }

const kernels::Format* format_of(const TensorSource::Context& context, const moe_tensor& tensor) {
  for (const int file : {tensor.file, tensor.scales.file, tensor.factor.file}) {
    require(file >= 0 && static_cast<size_t>(file) < context.files.size(),
            "a tensor names a file that the model does not have");
  }
  require(is_present(tensor), "a block lacks one of its tensors");
  const std::string name = text_of(tensor.format);
  const kernels::Format* format = kernels::find_format(context.kernels, name, has_scales(tensor));
  if (format != nullptr) return format;
  throw tensor_fault(
      context.files, tensor, MOE_UNSUPPORTED,
      "is stored as " + name + ", for which there is no kernel; choose another quantization");
}

void check_shape(const TensorSource::Context& context, const moe_tensor& tensor, bool fits) {
  if (fits && std::min(tensor.rows, tensor.columns) >= 1 && tensor.columns <= kLargestDimension) {
    return;
  }
  throw tensor_fault(context.files, tensor, MOE_BAD_FILE,
                     "has a shape that does not fit the model");
}

void check_blocks(const TensorSource::Context& context, const moe_tensor& tensor,
                  const Matrix& matrix) {
  if (matrix.columns % matrix.format->block_weights == 0) return;
  throw tensor_fault(context.files, tensor, MOE_UNSUPPORTED,
                     std::string("has rows that are not whole blocks of ") + matrix.format->name);
}

}  // namespace

Error tensor_fault(const ModelFiles& files, const moe_tensor& tensor, moe_status status,
                   const std::string& cause) {
  return {status, files.at(tensor.file).path() + ": tensor " + text_of(tensor.name) + " " + cause};
}

TensorSource::TensorSource(const Context& context, const moe_tensor& tensor)
    : file_(tensor.file), offset_(tensor.offset) {
  const kernels::Format* format = format_of(context, tensor);
  check_shape(context, tensor, true);
  shape_ = stored_ = Matrix{format, tensor.rows, tensor.columns};
  if (tensor.bytes != stored_bytes() || tensor.offset > INT64_MAX - tensor.bytes) {
    check_blocks(context, tensor, stored_);
    throw tensor_fault(context.files, tensor, MOE_BAD_FILE,
                       "has a byte range that does not fit its shape");
  }
  if (has_scales(tensor)) scales_.emplace(tensor.scales, stored_.scales_per_row());
  if (tensor.factor.format[0] != 0) factor_.emplace(tensor.factor, 1);
}

TensorSource TensorSource::matrix(const Context& context, const moe_tensor& tensor, int rows,
                                  int columns) {
  TensorSource source(context, tensor);
  source.transposed_ = tensor.transposed != 0;
  const std::pair stored = source.transposed_ ? std::pair(columns, rows) : std::pair(rows, columns);
  check_shape(context, tensor,
              stored == std::pair(tensor.rows, tensor.columns) && tensor.rows <= kLargestDimension);
  check_blocks(context, tensor, source.stored_);
  // A block's weights share a scale along the row, so only as floats can they be transposed.
  const kernels::Format* format = source.stored_.format;
  if (source.transposed_ && format->interleave_columns == nullptr) {
    format = kernels::find_format(context.kernels, "F32");
  }
  source.shape_ = {format, rows, columns};
  check_blocks(context, tensor, source.shape_);
  return source;
}

TensorSource TensorSource::vector(const Context& context, const moe_tensor& tensor, int length) {
  require(!has_scales(tensor) && tensor.transposed == 0, "a vector has no scales and one order");
  TensorSource source(context, tensor);
  check_shape(context, tensor,
              int64_t{tensor.rows} * tensor.columns == length && length <= kLargestDimension);
  source.shape_ = source.stored_ = {source.stored_.format, 1, length};
  if (source.stored_.format->quantized_input) check_blocks(context, tensor, source.stored_);
  source.is_vector_ = true;
  return source;
}

TensorSource TensorSource::table(const Context& context, const moe_tensor& tensor, int columns) {
  TensorSource source(context, tensor);
  check_shape(context, tensor, tensor.columns == columns && tensor.transposed == 0);
  check_blocks(context, tensor, source.stored_);
  return source;
}

size_t TensorSource::group_bytes() const {
  return is_vector_ ? kernels::padded(shape_.columns) * sizeof(float) : shape_.group_bytes;
}

ByteRange TensorSource::range(int first_row, int rows) const {
  return {offset_ + first_row * stored_.stored_row_bytes(), rows * stored_.stored_row_bytes()};
}

int TensorSource::piece_rows(int first_row) const {
  const auto groups = static_cast<int>(kPieceBytes / range(0, kRowGroup).bytes);
  return std::min(std::max(groups, 1) * kRowGroup, stored_.rows - first_row);
}

void TensorSource::grow(Staging::Sizes& sizes, int rows) const {
  const size_t widened_bytes = kRowGroup * sizeof(float) * stored_.scales_per_row();
  size_t group_bytes = 0;
  if (is_vector_) {
    group_bytes = stored_.format->group_bytes(kVectorRun);
  } else if (rows == 1 || shape_.format != stored_.format) {
    group_bytes = stored_.group_bytes + stored_.columns * sizeof(float);
  }
  sizes.piece_bytes = std::max(sizes.piece_bytes, range(0, rows).bytes);
  sizes.widened_bytes = std::max(sizes.widened_bytes, widened_bytes);
  sizes.group_bytes = std::max(sizes.group_bytes, group_bytes);
  if (scales_) sizes.scale_bytes = std::max(sizes.scale_bytes, scales_->most_bytes(rows));
  if (factor_) sizes.scale_bytes = std::max(sizes.scale_bytes, factor_->most_bytes(1));
}

void TensorSource::each_group(const uint8_t* stored, int first_row, int rows, ModelFiles& files,
                              Staging& staging,
                              FunctionRef<void(const kernels::Stored&, int)> use) const {
  float factor = 1;
  if (factor_) {
    factor_->widen(files[factor_->file()].fetch(factor_->range(0, 1), staging.scales), 0, 1,
                   &factor);
  }
  const ByteRange scale_range = scales_ ? scales_->range(first_row, rows) : ByteRange{};
  const uint8_t* stored_scales =
      scales_ ? files[scales_->file()].fetch(scale_range, staging.scales) : nullptr;
  for (int done = 0; done < rows; done += kRowGroup) {
    const int row = first_row + done;
    const int count = std::min(kRowGroup, rows - done);
    if (scales_) {
      const uint64_t skipped = scales_->range(row, count).offset - scale_range.offset;
      scales_->widen(stored_scales + skipped, row, count, staging.widened);
    }
    use({stored + done * stored_.stored_row_bytes(), count, stored_.columns, staging.widened,
         factor},
        row);
  }
}

void TensorSource::widen_vector(const uint8_t* stored, uint8_t* group, float* values) const {
  const kernels::Format& format = *stored_.format;
  for (int first = 0; first < stored_.columns; first += kVectorRun) {
    // Padded, since a float vector may end inside a block.
    uint8_t run[kVectorRun * sizeof(float)] = {};
    const int count = std::min(kVectorRun, stored_.columns - first);
    const int blocks = (count - 1) / format.block_weights + 1;
    std::copy_n(stored + Matrix{&format, 1, first}.stored_row_bytes(),
                Matrix{&format, 1, count}.stored_row_bytes(), run);
    format.interleave({run, 1, blocks * format.block_weights}, group);
    format.read_row(group, blocks * format.block_weights, 0, values + first);
  }
  std::fill(values + stored_.columns, values + kernels::padded(stored_.columns), 0.0F);
}

// `stored` is in the format that the matrix has in memory.
void TensorSource::put_columns(const uint8_t* stored, int first, int count,
                               FunctionRef<uint8_t*(int)> place) const {
  const size_t weight_bytes = shape_.format->block_bytes / shape_.format->block_weights;
  for (int row = 0; row < shape_.rows; row += kRowGroup) {
    shape_.format->interleave_columns(
        {stored + row * weight_bytes, shape_.rows * weight_bytes,
         std::min(kRowGroup, shape_.rows - row), first, count, shape_.columns},
        place(row / kRowGroup));
  }
}

void TensorSource::lay_out(const uint8_t* stored, int first_row, ModelFiles& files,
                           Staging& staging, FunctionRef<uint8_t*(int)> place) const {
  const kernels::Format& format = *stored_.format;
  const int rows = piece_rows(first_row);
  if (is_vector_) {
    widen_vector(stored, staging.group, reinterpret_cast<float*>(place(0)));
  } else if (!transposed_) {
    each_group(stored, first_row, rows, files, staging, [&](const kernels::Stored& group, int row) {
      format.interleave(group, place(row / kRowGroup));
    });
  } else if (shape_.format == &format) {
    put_columns(stored, first_row, rows, place);
  } else {
    uint8_t* floats = staging.group + stored_.group_bytes;
    each_group(stored, first_row, rows, files, staging, [&](const kernels::Stored& group, int row) {
      format.interleave(group, staging.group);
      for (int i = 0; i < group.rows; ++i) {
        format.read_row(staging.group, stored_.columns, i, reinterpret_cast<float*>(floats));
        put_columns(floats, row + i, 1, place);
      }
    });
  }
}

void TensorSource::read_row(int row, ModelFiles& files, Staging& staging, float* values) const {
  const uint8_t* stored = files[file_].fetch(range(row, 1), staging.piece);
  each_group(stored, row, 1, files, staging, [&](const kernels::Stored& group, int /*row*/) {
    stored_.format->interleave(group, staging.group);
    stored_.format->read_row(staging.group, stored_.columns, 0, values);
  });
}

}  // namespace moe
