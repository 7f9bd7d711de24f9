#include "experts/resident_store.h"

namespace moe {

ResidentStore::ResidentStore(const ExpertCatalog& catalog, WeightSet& weights)
    : ExpertStore(catalog), experts_(catalog.size()), memory_bytes_(catalog.memory_bytes()) {
  wave_.reserve(catalog.widest_layer());
  for (int key = 0; key < catalog.size(); ++key) {
    for (const ExpertPart& part : catalog.parts(key)) {
      const WeightSet::Item& item = weights.add(part.source);
      Linear& linear = experts_[key].*part.linear;
      if (part.source.is_vector()) {
        linear.bias = &item.vector;
      } else {
        linear.weight = &item.matrix;
      }
    }
  }
}

void ResidentStore::visit(const Need& need, const Visitor& visitor) {
  wave_.clear();
  for (const Demand& demand : need.demands) wave_.push_back({demand.key, &experts_[demand.key]});
  hits_ += wave_.size();
  visitor.meanwhile();
  visitor.use(wave_);
}

bool ResidentStore::lend(int key, FunctionRef<void(const FeedForward&)> copy) {
  copy(experts_[key]);
  return true;
}

void ResidentStore::warm(std::span<const int> keys, uint32_t /*request*/, OnWarm on_warm) {
  on_warm(static_cast<int>(keys.size()), nullptr);
}

void ResidentStore::report(moe_statistics& statistics) const {
  statistics.expert_hits = hits_;
  statistics.cached_expert_bytes = memory_bytes_;
}

}  // namespace moe
