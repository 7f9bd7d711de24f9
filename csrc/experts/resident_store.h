// The store for a model that fits in memory: every Expert is read at load, and all are hits.
#pragma once

#include <vector>

#include "experts/expert_store.h"
#include "weights/weight_set.h"

namespace moe {

class ResidentStore final : public ExpertStore {
 public:
  // Adds every Expert to the weights, which are yet to be loaded.
  ResidentStore(const ExpertCatalog& catalog, WeightSet& weights);

  void visit(const Need& need, const Visitor& visitor) override;
  bool lend(int key, FunctionRef<void(const FeedForward&)> copy) override;
  void warm(std::span<const int> keys, uint32_t request, OnWarm on_warm) override;
  void report(moe_statistics& statistics) const override;

 private:
  std::vector<FeedForward> experts_;
  std::vector<Expert> wave_;
  uint64_t memory_bytes_;
  std::atomic<uint64_t> hits_{0};
};

}  // namespace moe
