// A tensor in its file, checked, and the way from its stored rows to row groups in memory.
#pragma once

#include <optional>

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
  // In memory it is one group: its values as floats.
  static TensorSource vector(const Context& context, const moe_tensor& tensor, int length);

  const Matrix& shape() const { return shape_; }
  bool is_vector() const { return is_vector_; }
  int file() const { return file_; }
  int groups() const { return kernels::padded(shape_.rows) / kernels::kRowGroup; }
  size_t group_bytes() const;
  size_t memory_bytes() const { return Arena::rounded(groups() * group_bytes()); }

  ByteRange range(int first_row, int rows) const;
  size_t stored_bytes() const { return range(0, shape_.rows).bytes; }
  // The rows of the piece that starts at `first_row`: whole groups, or all that are left.
  int piece_rows(int first_row) const;
  void grow(Staging::Sizes& sizes) const;

  // Puts each group of a piece where `place` says. `stored` holds the piece's range.
  void lay_out(const uint8_t* stored, int first_row, ModelFiles& files, Staging& staging,
               FunctionRef<uint8_t*(int group)> place) const;

 private:
  TensorSource(const Context& context, const moe_tensor& tensor, int rows, int columns);

  Matrix shape_;
  bool is_vector_ = false;
  int file_;
  uint64_t offset_;
  std::optional<Scales> scales_;
};

inline bool is_present(const moe_tensor& tensor) { return tensor.format[0] != 0; }

}  // namespace moe
