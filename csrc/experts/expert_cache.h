// Which Experts are in memory, within a number of pages. Its owner does the locking.
#pragma once

#include "experts/cache_memory.h"
#include "experts/paging.h"
#include "experts/policy.h"

namespace moe {

class ExpertCache {
 public:
  enum class Claim : uint8_t { kNone, kPrefetched, kWanted };
  // Why an Expert that has not been used yet was read.
  enum class Ahead : uint8_t { kNo, kPrefetch, kWarm };

  struct Entry {
    PagedExpert* expert = nullptr;  // null while it has no pages
    int chain = CacheMemory::kNone;
    uint32_t request = 0;  // the last request to warm this Expert
    bool loading = false;
    bool warming = false;  // a call of warm waits for it
    bool lent = false;
    Claim claim = Claim::kNone;
    Ahead ahead = Ahead::kNo;
    std::exception_ptr failure;  // of a read that was wanted

    bool ready() const { return expert != nullptr && !loading; }
    bool in_use() const { return loading || lent || claim == Claim::kWanted; }
  };

  ExpertCache(const ExpertCatalog& catalog, moe_cache_policy policy, uint64_t most_bytes);

  static uint64_t table_bytes(const ExpertCatalog& catalog, const Paging& paging);

  Entry& operator[](int key) { return entries_[key]; }
  Policy& policy() { return *policy_; }
  const Paging& paging() const { return paging_; }
  int capacity_pages() const { return memory_.limit(); }

  // Gives an Expert pages, evicting others that `may_evict` allows. One in use is never offered.
  bool admit(int key, FunctionRef<bool(const Entry&)> may_evict);
  void evict(int key);
  // Returns false while an Expert in use lies beyond the new size; call it again then.
  bool resize(uint64_t bytes);

  // Any thread may read these.
  std::atomic<uint64_t> held_bytes{0};
  std::atomic<uint64_t> touched_bytes{0};
  std::atomic<uint64_t> prefetches_wasted{0};

 private:
  Paging paging_;
  CacheMemory memory_;
  std::unique_ptr<Policy> policy_;
  std::vector<Entry> entries_;
};

}  // namespace moe
