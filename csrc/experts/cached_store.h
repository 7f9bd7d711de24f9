// The store for a model larger than memory: Experts are read as layers ask for them.
//
// A visit starts the reads of its misses, computes its hits meanwhile, and then takes the misses
// as they land. Only a window of misses holds pages at once, and the pages of one that has been
// used are free for the next. So any cache that holds the largest Expert works, and a prompt that
// needs every Expert reads each once and displaces only the coldest.
#pragma once

#include <optional>

#include "experts/expert_cache.h"
#include "experts/read_queue.h"
#include "support/budget.h"

namespace moe {

class CachedStore final : public ExpertStore {
 public:
  // The caller has charged `least_cache_bytes`. The rest of the cache is borrowed from the budget.
  CachedStore(const ExpertCatalog& catalog, ModelFiles& files, const moe_placement& placement,
              std::shared_ptr<Budget> budget);
  ~CachedStore() override;
  CachedStore(const CachedStore&) = delete;
  CachedStore& operator=(const CachedStore&) = delete;

  // Fills in the figures of the cache.
  static void measure(const ExpertCatalog& catalog, moe_footprint& footprint);

  void visit(const Need& need, const Visitor& visitor) override;
  bool lend(int key, FunctionRef<void(const FeedForward&)> copy) override;
  bool can_prefetch() const override { return true; }
  void prefetch(std::span<const int> keys) override;
  void drop_prefetches() override;
  void warm(std::span<const int> keys, uint32_t request, OnWarm on_warm) override;
  void report(moe_statistics& statistics) const override;

 private:
  using Entry = ExpertCache::Entry;
  using Claim = ExpertCache::Claim;
  using Ahead = ExpertCache::Ahead;

  struct Wanted {
    int key;
    int window_pages;  // 0 for a hit
  };
  struct Warming {
    OnWarm on_warm;
    int held = 0;
    int loading = 0;
    std::exception_ptr failure;
  };

  void claim(const Need& need);
  void replace_prefetches();
  bool start_read(int key, ReadQueue::Urgency urgency, FunctionRef<bool(const Entry&)> may_evict);
  int window_pages() const;
  bool start_misses();
  void start_prefetches();
  bool start_warming(int key, uint32_t request, std::unique_lock<std::mutex>& lock);
  void gather_wave(int most_pages, const Visitor& visitor);
  void abandon();
  void on_read_end(int key, const ReadQueue::Outcome& outcome);
  void resize(uint64_t borrowed_bytes);

  int expert_count_;
  uint64_t least_bytes_;
  std::mutex mutex_;
  std::condition_variable changed_;  // a read has ended, or a claim has
  ExpertCache cache_;
  std::vector<Wanted> wanted_;  // not yet used; misses first
  std::vector<Expert> wave_;
  std::vector<int> prefetch_keys_;  // the Experts claimed as kPrefetched
  std::vector<int> next_prefetch_keys_;
  Warming warming_;

  std::atomic<uint64_t> hits_{0};
  std::atomic<uint64_t> misses_{0};
  std::atomic<uint64_t> prefetches_used_{0};
  std::atomic<uint64_t> waited_nanoseconds_{0};

  // These are destroyed first, since their threads call back into the members above.
  ReadQueue reads_;
  std::optional<Loan> loan_;
};

}  // namespace moe
