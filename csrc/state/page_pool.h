// Pages of sequence state, each holding kPageTokens positions of every layer.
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
#include "support/budget.h"

namespace moe {

class PagePool {
 public:
  PagePool(std::shared_ptr<Budget> budget, size_t page_bytes);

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
  std::list<Slab> slabs_;
  std::atomic<uint64_t> held_bytes_{0};
};

}  // namespace moe
