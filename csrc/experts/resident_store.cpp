#include "experts/resident_store.h"

#include <algorithm>

namespace moe {

ExpertLayer ResidentStore::add_layer(std::span<const moe_feed_forward> experts, int hidden_size) {
  const uint64_t bytes_before = weights_.memory_bytes();
  ExpertLayer layer{static_cast<int>(layers_.size()), 0, false};
  std::vector<FeedForward>& held = layers_.emplace_back();
  for (const moe_feed_forward& description : experts) {
    const FeedForward& expert =
        held.emplace_back(weights_.add_feed_forward(description, hidden_size));
    layer.width = std::max(layer.width, expert.gate.weight->rows);
    layer.wants_quantized_input |= wants_quantized_input({expert.gate, expert.up});
  }
  wave_.reserve(experts.size());
  memory_bytes_ += weights_.memory_bytes() - bytes_before;
  return layer;
}

void ResidentStore::visit(int layer, std::span<const int> wanted,
                          FunctionRef<void(std::span<const Expert>)> use) {
  wave_.clear();
  for (const int id : wanted) wave_.push_back({id, &layers_[layer][id]});
  hits += wanted.size();
  use(wave_);
}

}  // namespace moe
