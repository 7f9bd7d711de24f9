// The adaptive replacement cache of Megiddo and Modha, over Experts of mixed sizes.
//
// Experts used once and those used again are kept apart, each in order of recency, and the
// recently evicted of each kind are remembered. A miss on one of those moves the target between
// the two. Experts that only a prompt or a prefetch brought in are in neither list, and leave
// first.
#include <algorithm>
#include <array>

#include "experts/policy.h"
#include "support/index_lists.h"

namespace moe {
namespace {

// A pass of more tokens than this uses most Experts, which says nothing of any of them.
constexpr int kSweepTokens = 16;

class ArcPolicy final : public Policy {
 public:
  explicit ArcPolicy(std::vector<int> sizes)
      : sizes_(std::move(sizes)),
        lists_(static_cast<int>(sizes_.size()), kLists),
        passing_(static_cast<int>(sizes_.size()), 1) {}

  void set_capacity(int64_t capacity) override {
    capacity_ = capacity;
    once_target_ = std::min(once_target_, capacity);
  }

  void observe(const Need& need) override {
    if (need.tokens > kSweepTokens) return;
    for (const Demand& demand : need.demands) use(demand.key);
  }

  void favour(int key) override { move(key, kAgain); }

  void add(int key) override {
    const int list = lists_.list_of(key);
    if (list != kOnce && list != kAgain) passing_.push_back(0, key);
  }

  void remove(int key) override {
    passing_.remove(key);
    if (lists_.list_of(key) == kOnce) move(key, kOnceGone);
    if (lists_.list_of(key) == kAgain) move(key, kAgainGone);
  }

  int victim(FunctionRef<bool(int)> evictable) override {
    const auto oldest = [&](const IndexLists& lists, int list) {
      int key = lists.front(list);
      while (key != IndexLists::kNone && !evictable(key)) key = lists.after(key);
      return key;
    };
    const bool once_first = totals_[kOnce] > once_target_;
    int key = oldest(passing_, 0);
    if (key == IndexLists::kNone) key = oldest(lists_, once_first ? kOnce : kAgain);
    if (key == IndexLists::kNone) key = oldest(lists_, once_first ? kAgain : kOnce);
    return key == IndexLists::kNone ? kNone : key;
  }

 private:
  enum List { kOnce, kAgain, kOnceGone, kAgainGone, kLists };

  void use(int key) {
    const int list = lists_.list_of(key);
    if (list == kOnceGone || list == kAgainGone) {
      const int64_t others = totals_[list == kOnceGone ? kAgainGone : kOnceGone];
      const int64_t step = sizes_[key] * std::max<int64_t>(others / totals_[list], 1);
      once_target_ += list == kOnceGone ? step : -step;
      once_target_ = std::clamp<int64_t>(once_target_, 0, capacity_);
    }
    move(key, list == IndexLists::kNone ? kOnce : kAgain);
    while (totals_[kOnceGone] > 0 && totals_[kOnce] + totals_[kOnceGone] > capacity_) {
      forget(lists_.front(kOnceGone));
    }
    while (totals_[kAgainGone] > 0 && total_ > 2 * capacity_) forget(lists_.front(kAgainGone));
  }

  void forget(int key) {
    if (lists_.list_of(key) == IndexLists::kNone) return;
    totals_[lists_.list_of(key)] -= sizes_[key];
    total_ -= sizes_[key];
    lists_.remove(key);
  }

  void move(int key, List list) {
    passing_.remove(key);
    forget(key);
    lists_.push_back(list, key);
    totals_[list] += sizes_[key];
    total_ += sizes_[key];
  }

  std::vector<int> sizes_;
  IndexLists lists_;
  IndexLists passing_;
  std::array<int64_t, kLists> totals_{};
  int64_t total_ = 0;
  int64_t capacity_ = 0;
  int64_t once_target_ = 0;
};

}  // namespace

std::unique_ptr<Policy> make_arc_policy(std::vector<int> sizes) {
  return std::make_unique<ArcPolicy>(std::move(sizes));
}

}  // namespace moe
