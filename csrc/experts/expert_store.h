// Where a mixture finds its Experts. Layers hold no Expert themselves, so only the store knows
// whether an Expert is resident or must be read. Only the engine thread calls a store, except for
// its statistics and `lend`.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <span>

#include "experts/catalog.h"

namespace moe {

struct Expert {
  int key;
  const FeedForward* weights;
};

struct Demand {
  int key;
  int tokens;
};

// What one layer of one pass needs.
struct Need {
  ExpertLayer layer;
  int tokens;
  std::span<const Demand> demands;  // by rising key
};

struct Visitor {
  // Work to overlap with the disk. It is called once the first reads have started.
  FunctionRef<void()> meanwhile;
  // Runs a wave of Experts, whose weights are valid only during the call.
  FunctionRef<void(std::span<const Expert>)> use;
  FunctionRef<void(int key, const std::exception_ptr& cause)> lose;
  // Once this returns false, the visit ends and skips the remaining Experts.
  FunctionRef<bool()> wanted;
};

class ExpertStore {
 public:
  // Gets how many of the first keys are now held. It may be called from any thread.
  using OnWarm = std::function<void(int held, const std::exception_ptr& failure)>;

  explicit ExpertStore(const ExpertCatalog& catalog) : tokens_(catalog.size()) {}
  virtual ~ExpertStore() = default;

  // Counts the use of Experts, wherever they will run.
  void count(std::span<const Demand> demands) {
    for (const Demand& demand : demands) {
      tokens_[demand.key].fetch_add(demand.tokens, std::memory_order_relaxed);
    }
  }
  // Passes each needed Expert once to `use`, or to `lose` if its read fails. The Experts come in
  // any order, and in any number of waves.
  virtual void visit(const Need& need, const Visitor& visitor) = 0;
  // Lets one other thread copy an Expert, as for a GPU. A cache may then drop its own copy. Returns
  // false if the Expert cannot be had now.
  virtual bool lend(int key, FunctionRef<void(const FeedForward&)> copy) = 0;

  virtual bool can_prefetch() const { return false; }
  // Called before a visit, with the Experts that the following visit will probably need, the
  // likeliest first.
  virtual void prefetch(std::span<const int> /*keys*/) {}
  // Cancels the prefetches of a pass that ends early.
  virtual void drop_prefetches() {}
  // Loads Experts ahead of need. It stops where it would have to evict an Expert that this request
  // or a later one has warmed. Only one call may be pending.
  virtual void warm(std::span<const int> keys, uint32_t request, OnWarm on_warm) = 0;

  // Fills in the store's own figures.
  virtual void report(moe_statistics& statistics) const = 0;
  // How many tokens have gone to each Expert.
  std::span<const std::atomic<uint64_t>> tokens() const { return tokens_; }

 private:
  std::vector<std::atomic<uint64_t>> tokens_;
};

// Which store a model gets depends on the whole catalog, so it comes only with the load.
struct Experts {
  ExpertCatalog catalog;
  std::unique_ptr<ExpertStore> store;
};

}  // namespace moe
