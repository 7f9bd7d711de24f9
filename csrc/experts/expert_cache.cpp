#include "experts/expert_cache.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

int pages_within(const Paging& paging, uint64_t bytes) {
  return static_cast<int>(std::min<uint64_t>(bytes / paging.page_bytes(), paging.total_pages()));
}

std::unique_ptr<Policy> make_policy(moe_cache_policy policy, const Paging& paging, int experts) {
  if (policy == MOE_CACHE_FREQUENCY) return make_frequency_policy(experts);
  std::vector<int> sizes(experts);
  for (int key = 0; key < experts; ++key) sizes[key] = paging.pages_of(key);
  return make_arc_policy(std::move(sizes));
}

}  // namespace

ExpertCache::ExpertCache(const ExpertCatalog& catalog, moe_cache_policy policy, uint64_t most_bytes)
    : paging_(catalog),
      memory_(paging_.page_bytes(), pages_within(paging_, most_bytes)),
      policy_(make_policy(policy, paging_, catalog.size())),
      entries_(catalog.size()) {}

uint64_t ExpertCache::table_bytes(const ExpertCatalog& catalog, const Paging& paging) {
  return catalog.size() * (sizeof(Entry) + Policy::kMostBytesPerExpert) +
         paging.total_pages() * CacheMemory::kTableBytesPerPage;
}

bool ExpertCache::admit(int key, FunctionRef<bool(const Entry&)> may_evict) {
  const int pages = paging_.pages_of(key);
  while (memory_.free_pages() < pages) {
    const int victim = policy_->victim([&](int other) {
      const Entry& entry = entries_[other];
      return entry.ready() && !entry.in_use() && may_evict(entry);
    });
    if (victim == Policy::kNone) return false;
    evict(victim);
  }
  Entry& entry = entries_[key];
  entry.expert = paging_.lay_out(key, [&] { return memory_.take(key, entry.chain); });
  policy_->add(key);
  held_bytes += pages * paging_.page_bytes();
  touched_bytes = memory_.touched_pages() * paging_.page_bytes();
  return true;
}

void ExpertCache::evict(int key) {
  Entry& entry = entries_[key];
  if (std::exchange(entry.ahead, Ahead::kNo) != Ahead::kNo) ++prefetches_wasted;
  entry.expert = nullptr;
  memory_.give_back(entry.chain);
  policy_->remove(key);
  held_bytes -= paging_.pages_of(key) * paging_.page_bytes();
}

// The Experts in the top pages are evicted, hot or not. That is a few Experts for each slab of
// sequence state, and it keeps the rest in whole huge pages.
bool ExpertCache::resize(uint64_t bytes) {
  const int pages = pages_within(paging_, bytes);
  if (pages != memory_.limit()) memory_.set_limit(pages);
  policy_->set_capacity(memory_.limit());
  bool emptied = true;
  for (int page = memory_.limit(); page < memory_.touched_pages(); ++page) {
    const int owner = memory_.owner(page);
    if (owner == CacheMemory::kNone) continue;
    if (entries_[owner].in_use()) {
      emptied = false;
    } else {
      evict(owner);
    }
  }
  if (emptied) memory_.trim();
  touched_bytes = memory_.touched_pages() * paging_.page_bytes();
  return emptied;
}

}  // namespace moe
