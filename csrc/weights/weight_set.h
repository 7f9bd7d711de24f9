// The weights that a model keeps in memory: collects them, and then reads them all.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <optional>
#include <tuple>

#include "platform/memory.h"
#include "support/thread_pool.h"
#include "weights/integers.h"
#include "weights/row_table.h"

namespace moe {

class WeightSet {
 public:
  using Finish = std::function<void(std::span<float> values)>;

  struct Item {
    TensorSource source;
    Matrix matrix;
    Vector vector;
    uint64_t memory_offset;
  };

  explicit WeightSet(const TensorSource::Context& context) : context_(context) {}

  // The matrices and vectors added from here on are searched at load, and `damage` gets the error
  // for the first that is not finite. A gate or a ranking could hide such a value in a pass.
  void watch(std::exception_ptr& damage) { damage_ = &damage; }

  // The results live as long as the set.
  const Item& add(const TensorSource& source);
  // A matrix that is added twice is held once.
  const Matrix* add_matrix(const moe_tensor& tensor, int rows, int columns);
  // `finish` may rework the values once they are read.
  const Vector* add_vector(const moe_tensor& tensor, int length, Finish finish = nullptr);
  Norm add_norm(const moe_norm& norm, int width);
  Linear add_linear(const moe_linear& linear, int rows, int columns);
  FeedForward add_feed_forward(const moe_feed_forward& block, int hidden_size);
  // The `add_any_` functions return an empty result for a part that the model does not have.
  const Vector* add_any_vector(const moe_tensor& tensor, int length);
  Norm add_any_norm(const moe_norm* norm, int width) {
    return norm != nullptr ? add_norm(*norm, width) : Norm{};
  }
  Linear add_any_linear(const moe_linear* linear, int rows, int columns) {
    return linear != nullptr ? add_linear(*linear, rows, columns) : Linear{};
  }
  const Integers* add_integers(const moe_integers& integers, size_t count, Integers::Check check,
                               std::string rule);
  RowTable* add_row_table(std::span<const moe_tensor> shards, int columns, int threads);

  uint64_t memory_bytes() const { return memory_bytes_ + other_bytes_; }
  uint64_t table_bytes_fetched() const;
  uint64_t file_bytes() const { return file_bytes_; }

  // The files must be open. Calls `on_read` from any of its threads with the size of each piece,
  // and gives up as soon as that returns false.
  void load(int threads, FunctionRef<bool(uint64_t bytes)> on_read);

 private:
  struct Piece {
    const Item* item;
    int first_row;
  };

  struct Watched {
    const Item* item;
    moe_tensor tensor;
    std::exception_ptr* damage;
  };

  const Item& add_watched(const TensorSource& source, const moe_tensor& tensor);
  std::vector<Piece> assign_memory();
  size_t read(const Piece& piece, Staging& staging) const;
  void find_damage(ThreadPool& pool, FunctionRef<bool()> go_on) const;

  TensorSource::Context context_;
  std::deque<Item> items_;
  std::vector<std::pair<const Item*, Finish>> finishes_;
  std::vector<Watched> watched_;
  std::exception_ptr* damage_ = nullptr;
  std::deque<Integers> integers_;
  std::deque<RowTable> row_tables_;
  std::map<std::tuple<int, uint64_t, int, uint64_t, uint64_t, const void*, int, int, int>,
           const Matrix*>
      known_;
  uint64_t memory_bytes_ = 0;  // of the items
  uint64_t other_bytes_ = 0;
  uint64_t file_bytes_ = 0;
  Staging::Sizes staging_sizes_;
  std::optional<platform::Memory> memory_;
};

}  // namespace moe
