#include "experts/cached_store.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "support/error.h"

namespace moe {
namespace {

// A cancel is only a store to an atomic, so a visit that waits for the disk looks this often.
constexpr auto kCancelPoll = std::chrono::milliseconds(2);
// The share of the cache that one visit's misses may hold, and so may its prefetches.
constexpr int kWindowsPerCache = 16;

}  // namespace

CachedStore::CachedStore(const ExpertCatalog& catalog, ModelFiles& files,
                         const moe_placement& placement, std::shared_ptr<Budget> budget)
    : ExpertStore(catalog),
      expert_count_(catalog.size()),
      least_bytes_(placement.least_cache_bytes),
      cache_(catalog, placement.cache_policy, placement.most_cache_bytes),
      reads_(catalog, files, mutex_,
             [this](int key, const ReadQueue::Outcome& outcome) { on_read_end(key, outcome); }) {
  const Paging& paging = cache_.paging();
  require(least_bytes_ >= paging.largest_expert_pages() * paging.page_bytes() &&
              least_bytes_ <= placement.most_cache_bytes,
          "the cache must hold the largest Expert");
  wanted_.reserve(catalog.widest_layer());
  wave_.reserve(catalog.widest_layer());
  prefetch_keys_.reserve(catalog.widest_layer());
  next_prefetch_keys_.reserve(catalog.widest_layer());
  loan_.emplace(std::move(budget), placement.most_cache_bytes - least_bytes_,
                [this](uint64_t bytes) { resize(bytes); });
}

CachedStore::~CachedStore() {
  const std::lock_guard lock(mutex_);
  for (int key = 0; key < expert_count_; ++key) {
    if (cache_[key].loading) reads_.withdraw(key);
  }
}

void CachedStore::measure(const ExpertCatalog& catalog, moe_footprint& footprint) {
  const Paging paging(catalog);
  footprint.least_cache_bytes = paging.largest_expert_pages() * paging.page_bytes();
  footprint.full_cache_bytes = paging.total_pages() * paging.page_bytes();
  footprint.cache_scratch_bytes =
      ExpertCache::table_bytes(catalog, paging) + ReadQueue::memory_bytes(catalog);
}

void CachedStore::report(moe_statistics& statistics) const {
  statistics.expert_hits = hits_;
  statistics.expert_misses = misses_;
  statistics.prefetches_used = prefetches_used_;
  statistics.prefetches_wasted = cache_.prefetches_wasted;
  statistics.read_wait_seconds = static_cast<double>(waited_nanoseconds_) * 1e-9;
  statistics.cached_expert_bytes = cache_.held_bytes;
  statistics.resident_bytes += std::max(cache_.touched_bytes.load(), least_bytes_) - least_bytes_;
}

void CachedStore::resize(uint64_t borrowed_bytes) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return cache_.resize(least_bytes_ + borrowed_bytes); });
}

bool CachedStore::start_read(int key, ReadQueue::Urgency urgency,
                             FunctionRef<bool(const Entry&)> may_evict) {
  if (!cache_.admit(key, may_evict)) return false;
  cache_[key].loading = true;
  reads_.submit(key, *cache_[key].expert, urgency);
  return true;
}

void CachedStore::on_read_end(int key, const ReadQueue::Outcome& outcome) {
  Entry& entry = cache_[key];
  entry.loading = false;
  if (!outcome.whole) {
    if (!outcome.begun) entry.ahead = Ahead::kNo;  // nothing was wasted on it
    if (entry.claim == Claim::kWanted) entry.failure = outcome.failure;
    cache_.evict(key);
  } else if (entry.ahead == Ahead::kPrefetch && entry.claim == Claim::kNone) {
    entry.ahead = Ahead::kNo;
    ++cache_.prefetches_wasted;
  }
  if (std::exchange(entry.warming, false)) {
    if (outcome.failure) warming_.failure = outcome.failure;
    if (--warming_.loading == 0) warming_.on_warm(warming_.held, warming_.failure);
  }
  changed_.notify_all();
}

// A hit is an Expert that this pass did not have to read, however early that read began.
void CachedStore::claim(const Need& need) {
  wanted_.clear();
  size_t misses = 0;
  for (const Demand& demand : need.demands) {
    Entry& entry = cache_[demand.key];
    entry.claim = Claim::kWanted;
    const bool begun = !entry.loading || reads_.promote(demand.key);
    const Ahead ahead = std::exchange(entry.ahead, Ahead::kNo);
    if (ahead != Ahead::kNo && begun) ++prefetches_used_;
    if (entry.ready() && ahead != Ahead::kPrefetch) {
      wanted_.push_back({demand.key, 0});
    } else {
      wanted_.push_back({demand.key, cache_.paging().pages_of(demand.key)});
      std::swap(wanted_.back(), wanted_[misses++]);
    }
  }
  misses_ += misses;
  hits_ += wanted_.size() - misses;
}

void CachedStore::prefetch(std::span<const int> keys) {
  next_prefetch_keys_.assign(keys.begin(), keys.end());
}

void CachedStore::drop_prefetches() {
  const std::lock_guard lock(mutex_);
  next_prefetch_keys_.clear();
  replace_prefetches();
  changed_.notify_all();
}

// Drops the old prefetches that nothing has claimed since, and lets the new ones claim.
void CachedStore::replace_prefetches() {
  for (const int key : prefetch_keys_) {
    Entry& entry = cache_[key];
    if (entry.claim != Claim::kPrefetched) continue;
    entry.claim = Claim::kNone;
    if (entry.ahead != Ahead::kPrefetch) continue;
    if (entry.loading) {
      reads_.withdraw(key);
    } else {
      entry.ahead = Ahead::kNo;
      ++cache_.prefetches_wasted;
    }
  }
  prefetch_keys_.swap(next_prefetch_keys_);
  next_prefetch_keys_.clear();
  for (const int key : prefetch_keys_) cache_[key].claim = Claim::kPrefetched;
}

int CachedStore::window_pages() const {
  return std::max(2 * cache_.paging().largest_expert_pages(),
                  cache_.capacity_pages() / kWindowsPerCache);
}

// Returns whether every miss has been started.
bool CachedStore::start_misses() {
  int pages = 0;
  for (const Wanted& wanted : wanted_) {
    if (cache_[wanted.key].expert != nullptr) pages += wanted.window_pages;
  }
  const auto unclaimed = [](const Entry& entry) { return entry.claim == Claim::kNone; };
  for (const Wanted& wanted : wanted_) {
    if (cache_[wanted.key].expert != nullptr || cache_[wanted.key].failure) continue;
    pages += wanted.window_pages;
    if (pages > window_pages()) return false;
    if (!start_read(wanted.key, ReadQueue::kDemand, unclaimed) &&
        !start_read(wanted.key, ReadQueue::kDemand, [](const Entry&) { return true; })) {
      return false;
    }
  }
  return true;
}

void CachedStore::start_prefetches() {
  const auto unclaimed = [](const Entry& entry) { return entry.claim == Claim::kNone; };
  int pages = 0;
  for (const int key : prefetch_keys_) {
    if (cache_[key].expert != nullptr) continue;
    pages += cache_.paging().pages_of(key);
    if (pages > window_pages() || !start_read(key, ReadQueue::kPrefetch, unclaimed)) return;
    cache_[key].ahead = Ahead::kPrefetch;
  }
}

// Moves Experts from those wanted to the wave, and reports those whose reads have failed.
void CachedStore::gather_wave(int most_pages, const Visitor& visitor) {
  wave_.clear();
  int pages = 0;
  std::erase_if(wanted_, [&](const Wanted& wanted) {
    Entry& entry = cache_[wanted.key];
    if (entry.failure) {
      entry.claim = Claim::kNone;
      visitor.lose(wanted.key, std::exchange(entry.failure, nullptr));
      return true;
    }
    if (!entry.ready() || pages > most_pages) return false;
    pages += cache_.paging().pages_of(wanted.key);
    wave_.push_back({wanted.key, &entry.expert->weights});
    return true;
  });
}

void CachedStore::abandon() {
  for (const Wanted& wanted : wanted_) {
    Entry& entry = cache_[wanted.key];
    entry.claim = Claim::kNone;
    entry.failure = nullptr;
    if (entry.expert == nullptr) cache_.policy().remove(wanted.key);
    if (entry.loading && !entry.warming) reads_.withdraw(wanted.key);
  }
  wanted_.clear();
  replace_prefetches();
  changed_.notify_all();
}

void CachedStore::visit(const Need& need, const Visitor& visitor) {
  std::unique_lock lock(mutex_);
  cache_.policy().observe(need);
  claim(need);
  replace_prefetches();
  bool all_started = false;
  const auto start_reads = [&] {
    if (!all_started && (all_started = start_misses())) start_prefetches();
  };
  start_reads();
  lock.unlock();
  visitor.meanwhile();
  lock.lock();
  while (!wanted_.empty()) {
    start_reads();
    // While misses wait for the window, short waves keep the disk from running dry.
    const size_t wanted_before = wanted_.size();
    gather_wave(all_started ? INT32_MAX / 2 : window_pages() / 4, visitor);
    if (!wave_.empty()) {
      lock.unlock();
      visitor.use(wave_);
      lock.lock();
      for (const Expert& expert : wave_) cache_[expert.key].claim = Claim::kNone;
      changed_.notify_all();
    } else if (wanted_.size() == wanted_before) {
      const auto started = std::chrono::steady_clock::now();
      changed_.wait_for(lock, kCancelPoll);
      waited_nanoseconds_ +=
          std::chrono::nanoseconds(std::chrono::steady_clock::now() - started).count();
    }
    if (!visitor.wanted()) abandon();
  }
}

bool CachedStore::lend(int key, FunctionRef<void(const FeedForward&)> copy) {
  std::unique_lock lock(mutex_);
  Entry& entry = cache_[key];
  const auto unclaimed = [](const Entry& other) { return other.claim == Claim::kNone; };
  if (entry.expert == nullptr &&
      (entry.claim != Claim::kNone || !start_read(key, ReadQueue::kWarm, unclaimed))) {
    return false;
  }
  entry.lent = true;
  changed_.wait(lock, [&] { return !entry.loading; });
  const bool ready = entry.ready();
  std::exception_ptr failure;
  if (ready) {
    const FeedForward& weights = entry.expert->weights;
    lock.unlock();
    try {
      copy(weights);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
  }
  entry.lent = false;
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
  if (ready && entry.claim == Claim::kNone) cache_.evict(key);
  return ready;
}

// It may evict what earlier requests brought in, and waits for pages that withdrawn reads hold.
bool CachedStore::start_warming(int key, uint32_t request, std::unique_lock<std::mutex>& lock) {
  const auto earlier = [&](const Entry& entry) { return entry.request < request; };
  while (!start_read(key, ReadQueue::kWarm, earlier)) {
    bool ending = false;
    for (int other = 0; other < expert_count_; ++other) {
      ending = ending || cache_[other].lent || (cache_[other].loading && !cache_[other].warming);
    }
    if (!ending) return false;
    changed_.wait(lock);
  }
  return true;
}

void CachedStore::warm(std::span<const int> keys, uint32_t request, OnWarm on_warm) {
  std::unique_lock lock(mutex_);
  require(warming_.loading == 0, "the cache is being warmed already");
  replace_prefetches();
  // Counted as a read, so that those that end during a wait do not finish the request.
  warming_ = {std::move(on_warm), 0, 1, nullptr};
  for (const int key : keys) {
    Entry& entry = cache_[key];
    if (entry.expert == nullptr) {
      if (!start_warming(key, request, lock)) break;
      entry.ahead = Ahead::kWarm;
    } else if (entry.loading && !entry.warming) {
      reads_.promote(key);  // it was withdrawn, and has not ended
      entry.ahead = Ahead::kWarm;
    }
    if (entry.loading && !std::exchange(entry.warming, true)) ++warming_.loading;
    entry.request = std::max(entry.request, request);
    cache_.policy().favour(key);
    ++warming_.held;
  }
  if (--warming_.loading == 0) warming_.on_warm(warming_.held, warming_.failure);
}

}  // namespace moe
