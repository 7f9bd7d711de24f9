// Equal pieces of sequence state, each holding something of every layer.
//
// Pages come from slabs, so that they lie in huge pages and a step seldom asks the system for
// memory. Each slab is charged to the budget while it exists. Only the engine thread takes and
// returns pages.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <vector>

#include "platform/memory.h"
#include "state/layout.h"
#include "support/budget.h"

namespace moe {

class PagePool {
 public:
  PagePool(std::shared_ptr<Budget> budget, size_t page_bytes, size_t slab_pages);

  // The page holds stale bytes. Throws if the budget is spent.
  uint8_t* take();
  void give_back(uint8_t* page) noexcept;

  uint64_t held_bytes() const { return held_bytes_.load(); }

 private:
  struct Slab {
    Slab(std::shared_ptr<Budget> budget, size_t pages, size_t page_bytes);

    Charge charge;
    platform::Memory memory;
    size_t bytes;
    size_t pages;
    std::vector<uint8_t*> free_pages;
  };

  std::shared_ptr<Budget> budget_;
  size_t page_bytes_;
  size_t slab_pages_;
  std::list<Slab> slabs_;
  std::atomic<uint64_t> held_bytes_{0};
};

// A model's pools. Only pages pile up, so only they come many to a slab.
struct StatePools {
  StatePools(const std::shared_ptr<Budget>& budget, const StateLayout& layout);

  static size_t slab_pages(size_t page_bytes);
  uint64_t held_bytes() const {
    return pages.held_bytes() + window_pages.held_bytes() + carried.held_bytes();
  }

  StateLayout layout;
  PagePool pages;
  PagePool window_pages;
  PagePool carried;
};

}  // namespace moe
