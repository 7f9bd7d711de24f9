// Where each Expert's tensors are in the model's files. A store knows where they are in memory.
//
// An Expert's key is its number through all mixtures, in order.
#pragma once

#include <array>
#include <map>
#include <span>
#include <vector>

#include "weights/tensor_source.h"

namespace moe {

// What a mixture must know of its Experts before it has any of them.
struct ExpertLayer {
  int first_key;
  int count;
  int width;  // the widest
  bool wants_quantized_input;
  HiddenForms hidden;
};

struct ExpertPart {
  TensorSource source;
  Linear FeedForward::*linear;  // the projection that has this weight or bias
};

class ExpertCatalog {
 public:
  static constexpr int kMostParts = 6;

  // For each part, its number of groups and their size in memory.
  using Shape = std::array<std::pair<int, size_t>, kMostParts>;

  explicit ExpertCatalog(const TensorSource::Context& context) : context_(context) {}

  ExpertLayer add_layer(std::span<const moe_feed_forward> experts, int hidden_size);

  int size() const { return static_cast<int>(first_parts_.size()) - 1; }
  int widest_layer() const { return widest_layer_; }
  std::span<const ExpertPart> parts(int key) const {
    return {parts_.data() + first_parts_[key], parts_.data() + first_parts_[key + 1]};
  }
  Shape shape_of(int key) const;
  // How many Experts have each shape.
  const std::map<Shape, int>& shapes() const { return shapes_; }

  uint64_t memory_bytes() const { return memory_bytes_; }
  uint64_t file_bytes() const { return file_bytes_; }
  uint64_t table_bytes() const { return parts_.size() * sizeof(ExpertPart); }
  const Staging::Sizes& staging_sizes() const { return staging_sizes_; }

 private:
  // Returns whether the projection takes quantized input.
  bool add_linear(const moe_linear& description, Linear FeedForward::*linear, int rows,
                  int columns);

  TensorSource::Context context_;
  std::vector<ExpertPart> parts_;
  std::vector<size_t> first_parts_{0};
  std::map<Shape, int> shapes_;
  int widest_layer_ = 0;
  uint64_t memory_bytes_ = 0;
  uint64_t file_bytes_ = 0;
  Staging::Sizes staging_sizes_;
};

}  // namespace moe
