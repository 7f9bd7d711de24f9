// The pages of the Expert cache: one range of addresses, used from the bottom up.
//
// Pages are reused without going back to the system, so a full cache takes no page faults. Only a
// lower limit gives memory back, from the top.
#pragma once

#include <vector>

#include "platform/memory.h"

namespace moe {

class CacheMemory {
 public:
  static constexpr int kNone = -1;
  static constexpr size_t kTableBytesPerPage = 2 * sizeof(int);

  CacheMemory(size_t page_bytes, int most_pages);

  int limit() const { return limit_; }
  int free_pages() const { return free_pages_; }
  int touched_pages() const { return touched_; }

  // Adds a page to an owner's chain, which starts as kNone. One must be free.
  uint8_t* take(int owner, int& chain);
  void give_back(int& chain);

  // Pages above a lowered limit stay with their owners, who must give them back before `trim`.
  void set_limit(int pages);
  int owner(int page) const { return pages_[page].owner; }
  void trim();

 private:
  struct Page {
    int owner = kNone;
    int next = kNone;
  };

  void make_free(int page);

  size_t page_bytes_;
  platform::Memory memory_;
  std::vector<Page> pages_;
  int limit_ = 0;
  int touched_ = 0;
  int first_free_ = kNone;  // among the pages that have been touched
  int free_pages_ = 0;
};

}  // namespace moe
