// Chooses the Expert to evict from the cache. A policy only ranks; the cache knows what may be
// evicted.
#pragma once

#include <memory>
#include <vector>

#include "experts/expert_store.h"

namespace moe {

class Policy {
 public:
  static constexpr int kNone = -1;
  static constexpr size_t kMostBytesPerExpert = 48;

  virtual ~Policy() = default;

  // The capacity has the same unit as the Experts' sizes.
  virtual void set_capacity(int64_t /*capacity*/) {}
  // Called before any of the need's misses is added.
  virtual void observe(const Need& need) = 0;
  // The application expects this Expert to be used.
  virtual void favour(int key) = 0;
  virtual void add(int key) = 0;
  // This is also called for an Expert that was observed but never added.
  virtual void remove(int key) = 0;
  virtual int victim(FunctionRef<bool(int key)> evictable) = 0;
};

std::unique_ptr<Policy> make_arc_policy(std::vector<int> sizes);
std::unique_ptr<Policy> make_frequency_policy(int experts);

}  // namespace moe
