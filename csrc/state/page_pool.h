// Equal pieces of sequence state, each holding something of every layer.
//
// Pages come from slabs, so that they lie in huge pages and a step seldom asks the system for
// memory. Each slab is charged to the budget while it exists. A page counts its users, and is
// free when the last has given it back. Only the engine thread takes and returns pages.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <unordered_set>
#include <vector>

#include "platform/memory.h"
#include "state/layout.h"
#include "state/state_holder.h"
#include "support/budget.h"

namespace moe {

class PageTable;

class PagePool {
 public:
  // A new slab takes at most one part in this many of what the budget has left, since Expert
  // caches, other pools and other models could use the rest.
  static constexpr uint64_t kSlabDivisor = 8;

  PagePool(std::shared_ptr<Budget> budget, size_t page_bytes, size_t slab_pages);

  // The page holds stale bytes. Throws if the budget is spent.
  uint8_t* take();
  void share(const uint8_t* page) noexcept;
  void give_back(uint8_t* page) noexcept;
  bool is_shared(const uint8_t* page) const noexcept;
  // Never the same for two pages, though one may get the other's address.
  uint64_t identity(const uint8_t* page) const noexcept { return identity_of(page); }
  // For a page that its only user is done with, and will fill again.
  void renew(const uint8_t* page) noexcept { identity_of(page) = ++pages_taken_; }
  // Whether this address, which may have been freed since, is still that page.
  bool holds(const uint8_t* page, uint64_t identity) const noexcept;
  // Frees slabs by moving their pages into the gaps of others. All users must be PageTables.
  void compact();

  size_t page_bytes() const { return page_bytes_; }
  uint64_t held_bytes() const { return held_pages_ * page_bytes_; }
  uint64_t used_bytes() const { return used_pages_ * page_bytes_; }
  // Safe on any thread, where it may lag behind a slab that comes or goes.
  uint64_t spare_bytes() const {
    const uint64_t held = held_bytes();
    return held - std::min(held, used_bytes());
  }

 private:
  friend class PageTable;

  struct Slab {
    Slab(std::shared_ptr<Budget> budget, size_t pages, size_t page_bytes);

    Charge charge;
    platform::Memory memory;
    std::vector<int> users;  // of each page
    std::vector<uint64_t> identities;
    std::vector<uint8_t*> free_pages;

    size_t used_pages() const { return users.size() - free_pages.size(); }
  };

  Slab& slab_of(const uint8_t* page) const noexcept;
  int& users_of(const uint8_t* page) const noexcept;
  uint64_t& identity_of(const uint8_t* page) const noexcept;
  uint8_t* take_free(const Slab* except) noexcept;
  void vacate(Slab& slab);
  void remove(const Slab& slab) noexcept;

  std::shared_ptr<Budget> budget_;
  size_t page_bytes_;
  size_t slab_pages_;
  std::map<const uint8_t*, std::unique_ptr<Slab>> slabs_;  // by address
  std::unordered_set<PageTable*> tables_;
  uint64_t pages_taken_ = 0;
  std::atomic<uint64_t> held_pages_{0};
  std::atomic<uint64_t> used_pages_{0};
};

// One sequence's pages of a pool, by position. A page that was let go is null.
class PageTable {
 public:
  explicit PageTable(PagePool& pool) : pool_(pool) {}
  ~PageTable();
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;

  std::span<uint8_t* const> pages() const { return pages_; }

  // Adds null pages or gives the last ones back.
  void resize(size_t count);
  void keep(size_t count) noexcept;
  // Starts again as the first pages of `source`.
  void share(const PageTable& source, size_t count);
  // Makes a page that this table alone uses, and so may write to: a new one, or a copy.
  uint8_t* own(size_t index);
  void drop(size_t index) noexcept;

 private:
  friend class PagePool;

  PagePool& pool_;
  std::vector<uint8_t*> pages_;
};

// A model's pools. Only pages pile up, so only they come many to a slab.
struct StatePools {
  StatePools(const std::shared_ptr<Budget>& budget, const StateLayout& layout);

  static size_t slab_pages(size_t page_bytes);
  uint64_t held_bytes() const {
    return pages.held_bytes() + window_pages.held_bytes() + carried.held_bytes() +
           logs.held_bytes();
  }
  uint64_t used_bytes() const {
    return pages.used_bytes() + window_pages.used_bytes() + carried.used_bytes() +
           logs.used_bytes();
  }
  void compact() {
    if (open_images == 0) pages.compact();
  }
  bool has_lost(const uint8_t* snapshot) const {
    return std::any_of(holders.begin(), holders.end(),
                       [&](const StateHolder* holder) { return holder->has_lost(snapshot); });
  }

  StateLayout layout;
  PagePool pages;
  PagePool window_pages;
  PagePool carried;
  PagePool logs;
  std::vector<StateHolder*> holders;
  int open_images = 0;  // other threads use their pages, which must stay where they are
};

}  // namespace moe
