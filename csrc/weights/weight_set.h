// The weights that a model keeps in memory: checks each description, then reads them all.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "moe.h"
#include "platform/file.h"
#include "platform/memory.h"
#include "support/function_ref.h"
#include "weights/matrix.h"
#include "weights/scales.h"

namespace moe {

// Bounds every dimension, so that the sizes derived from them cannot overflow.
inline constexpr int kLargestDimension = 1 << 21;

class WeightSet {
 public:
  WeightSet(const kernels::Kernels& kernels, std::vector<std::string> paths);

  // The results live as long as the set. A tensor that is added twice is held once.
  const Matrix* add_matrix(const moe_tensor& tensor, int rows, int columns);
  const Vector* add_vector(const moe_tensor& tensor, int length);
  Linear add_linear(const moe_linear& linear, int rows, int columns);
  FeedForward add_feed_forward(const moe_feed_forward& block, int hidden_size);

  uint64_t memory_bytes() const { return memory_bytes_; }
  uint64_t file_bytes() const { return file_bytes_; }

  // Calls `on_read` from any of its threads with the size of each piece, and gives up as soon as
  // that returns false.
  void load(int threads, FunctionRef<bool(uint64_t bytes)> on_read);

 private:
  struct Item {
    Matrix matrix;
    std::optional<Vector> vector;  // set if the one row is to be widened to float32
    std::optional<Scales> scales;
    int file;
    uint64_t file_offset;
    uint64_t memory_offset;
  };
  struct Piece {
    const Item* item;
    int first_row;
    int rows;
  };
  struct Staging {
    std::vector<uint8_t> bytes;
    std::vector<float> scales;
  };
  using Files = std::deque<platform::File>;

  Matrix check(const moe_tensor& tensor, int rows, int columns) const;
  Item& add(const moe_tensor& tensor, const Matrix& matrix, size_t memory_bytes);
  std::vector<Piece> assign_memory();
  void read(const Piece& piece, const Files& files, Staging& staging) const;

  const kernels::Kernels& kernels_;
  std::vector<std::string> paths_;
  std::deque<Item> items_;
  std::map<std::tuple<int, uint64_t, uint64_t, const void*, int, int>, const Matrix*> known_;
  uint64_t memory_bytes_ = 0;
  uint64_t file_bytes_ = 0;
  std::optional<platform::Memory> memory_;
};

inline bool is_present(const moe_tensor& tensor) { return tensor.format[0] != 0; }
inline bool has_scales(const moe_tensor& tensor) { return tensor.scales.format[0] != 0; }

}  // namespace moe
