// A validated tensor in its file, and the conversion of its stored rows to row groups in memory.
#pragma once

#include <optional>

#include "support/error.h"
#include "support/function_ref.h"
#include "weights/scales.h"
#include "weights/staging.h"

namespace moe {

// Bounds every dimension, so that the sizes derived from them cannot overflow.
inline constexpr int kLargestDimension = 1 << 21;
// Tensors are read in pieces of about this size.
inline constexpr size_t kPieceBytes = size_t{1} << 20;

class TensorSource {
 public:
  struct Context {
    const kernels::Kernels& kernels;
    ModelFiles& files;
  };

  static TensorSource matrix(const Context& context, const moe_tensor& tensor, int rows,
                             int columns);
  // In memory a vector is one group: all of the tensor's values as floats.
  static TensorSource vector(const Context& context, const moe_tensor& tensor, int length);
  // A table is only read a row at a time, so its number of rows has no limit.
  static TensorSource table(const Context& context, const moe_tensor& tensor, int columns);

  const Matrix& shape() const { return shape_; }
  bool is_vector() const { return is_vector_; }
  int file() const { return file_; }
  int groups() const { return kernels::padded(shape_.rows) / kernels::kRowGroup; }
  size_t group_bytes() const;
  size_t memory_bytes() const { return Arena::rounded(groups() * group_bytes()); }

  // From here on, rows are those of the file, which are columns if the tensor is transposed.
  int stored_rows() const { return stored_.rows; }
  ByteRange range(int first_row, int rows) const;
  size_t stored_bytes() const { return range(0, stored_.rows).bytes; }
  // The rows of the piece that starts at `first_row`: whole groups, or all that are left.
  int piece_rows(int first_row) const;
  // Enlarges `sizes` to hold a read of up to `rows` rows.
  void grow(Staging::Sizes& sizes, int rows) const;

  // Puts a piece into the groups that `place` gives. `stored` holds the piece's range.
  void lay_out(const uint8_t* stored, int first_row, ModelFiles& files, Staging& staging,
               FunctionRef<uint8_t*(int group)> place) const;
  void read_row(int row, ModelFiles& files, Staging& staging, float* values) const;

 private:
  TensorSource(const Context& context, const moe_tensor& tensor);

  // Calls use(stored, row) for each group of these rows.
  void each_group(const uint8_t* stored, int first_row, int rows, ModelFiles& files,
                  Staging& staging, FunctionRef<void(const kernels::Stored&, int)> use) const;
  void widen_vector(const uint8_t* stored, uint8_t* group, float* values) const;
  void put_columns(const uint8_t* stored, int first, int count,
                   FunctionRef<uint8_t*(int)> place) const;

  Matrix stored_;
  Matrix shape_;
  bool is_vector_ = false;
  bool transposed_ = false;
  int file_;
  uint64_t offset_;
  std::optional<Scales> scales_;
  std::optional<Scales> factor_;
};

// An error that names the tensor and its file.
Error tensor_fault(const ModelFiles& files, const moe_tensor& tensor, moe_status status,
                   const std::string& cause);

inline bool is_present(const moe_tensor& tensor) { return tensor.format[0] != 0; }

}  // namespace moe
