#include "experts/cache_memory.h"

#include <algorithm>
#include <utility>

namespace moe {

CacheMemory::CacheMemory(size_t page_bytes, int most_pages)
    : page_bytes_(page_bytes), memory_(page_bytes * most_pages), pages_(most_pages) {}

uint8_t* CacheMemory::take(int owner, int& chain) {
  const int page =
      first_free_ == kNone ? touched_++ : std::exchange(first_free_, pages_[first_free_].next);
  --free_pages_;
  pages_[page] = {owner, std::exchange(chain, page)};
  return memory_.data() + page * page_bytes_;
}

void CacheMemory::make_free(int page) {
  pages_[page].owner = kNone;
  if (page >= limit_) return;
  pages_[page].next = std::exchange(first_free_, page);
  ++free_pages_;
}

void CacheMemory::give_back(int& chain) {
  while (chain != kNone) make_free(std::exchange(chain, pages_[chain].next));
}

void CacheMemory::set_limit(int pages) {
  limit_ = std::min(pages, static_cast<int>(pages_.size()));
  first_free_ = kNone;
  free_pages_ = std::max(limit_ - touched_, 0);
  for (int page = touched_; page-- > 0;) {
    if (pages_[page].owner == kNone) make_free(page);
  }
}

void CacheMemory::trim() {
  if (touched_ <= limit_) return;
  touched_ = limit_;
  memory_.discard_from(limit_ * page_bytes_);
}

}  // namespace moe
