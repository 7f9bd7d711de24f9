#include "experts/catalog.h"

#include <algorithm>

namespace moe {

bool ExpertCatalog::add_linear(const moe_linear& description, Linear FeedForward::*linear, int rows,
                               int columns) {
  const auto weight = TensorSource::matrix(context_, description.weight, rows, columns);
  parts_.push_back({weight, linear});
  if (is_present(description.bias)) {
    parts_.push_back({TensorSource::vector(context_, description.bias, rows), linear});
  }
  return weight.shape().format->quantized_input;
}

ExpertLayer ExpertCatalog::add_layer(std::span<const moe_feed_forward> experts, int hidden_size) {
  ExpertLayer layer{size(), static_cast<int>(experts.size()), 0, false, {}};
  widest_layer_ = std::max(widest_layer_, layer.count);
  for (const moe_feed_forward& expert : experts) {
    const int width = expert.width;
    require(width >= 1 && width <= kLargestDimension, "an Expert's width is out of range");
    layer.width = std::max(layer.width, width);
    const bool alternating = !is_present(expert.up.weight);
    if (alternating || is_present(expert.gate.weight)) {
      layer.wants_quantized_input |=
          add_linear(expert.gate, &FeedForward::gate, alternating ? 2 * width : width, hidden_size);
    }
    if (!alternating) {
      layer.wants_quantized_input |= add_linear(expert.up, &FeedForward::up, width, hidden_size);
    }
    layer.hidden.add(add_linear(expert.down, &FeedForward::down, hidden_size, width));
    first_parts_.push_back(parts_.size());

    const int key = size() - 1;
    ++shapes_[shape_of(key)];
    for (const ExpertPart& part : parts(key)) {
      memory_bytes_ += part.source.memory_bytes();
      file_bytes_ += part.source.stored_bytes();
      part.source.grow(staging_sizes_, part.source.piece_rows(0));
    }
  }
  return layer;
}

ExpertCatalog::Shape ExpertCatalog::shape_of(int key) const {
  Shape shape{};
  const std::span<const ExpertPart> own = parts(key);
  std::transform(own.begin(), own.end(), shape.begin(), [](const ExpertPart& part) {
    return std::pair(part.source.groups(), part.source.group_bytes());
  });
  return shape;
}

}  // namespace moe
