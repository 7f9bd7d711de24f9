// Where a mixture finds its Experts. Layers hold no Expert themselves, so whether one is resident
// or has to be fetched is the store's business alone. Only the engine thread calls a store, except
// for its statistics and `lend`.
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
  // Other work, which is done once the first reads have started.
  FunctionRef<void()> meanwhile;
  // An Expert is valid only during the call that brings it.
  FunctionRef<void(std::span<const Expert>)> use;
  FunctionRef<void(int key, const std::exception_ptr& cause)> lose;
  // Once this is false, the visit ends without the rest.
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
  // Each Expert of the need is used or lost once, in any order and any number of waves.
  virtual void visit(const Need& need, const Visitor& visitor) = 0;
  // Shows an Expert to one other thread, which keeps a copy, so a cache may then drop its own.
  // Returns false if the Expert cannot be had now.
  virtual bool lend(int key, FunctionRef<void(const FeedForward&)> copy) = 0;

  virtual bool takes_guesses() const { return false; }
  // Before a visit: what the visit after it will probably need, the likeliest first.
  virtual void guess(std::span<const int> /*keys*/) {}
  // For a pass that ends early.
  virtual void drop_guesses() {}
  // Brings Experts in ahead of need, until only those of this or a later request could make room.
  // One call at a time.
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
