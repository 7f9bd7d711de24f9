#include "state/page_pool.h"

#include <algorithm>
#include <functional>

namespace moe {

PagePool::Slab::Slab(std::shared_ptr<Budget> budget, size_t pages, size_t page_bytes)
    : charge(std::move(budget), pages * page_bytes, "the next page of sequence state"),
      memory(pages * page_bytes),
      bytes(pages * page_bytes),
      pages(pages) {
  for (size_t page = pages; page-- > 0;) free_pages.push_back(memory.data() + page * page_bytes);
}

PagePool::PagePool(std::shared_ptr<Budget> budget, size_t page_bytes, size_t slab_pages)
    : budget_(std::move(budget)), page_bytes_(page_bytes), slab_pages_(slab_pages) {}

uint8_t* PagePool::take() {
  auto slab = std::find_if(slabs_.begin(), slabs_.end(),
                           [](const Slab& candidate) { return !candidate.free_pages.empty(); });
  if (slab == slabs_.end()) {
    // Half of what is left at most, since other models may share the budget.
    const uint64_t pages = std::min<uint64_t>(slab_pages_, budget_->free_bytes() / 2 / page_bytes_);
    slab = slabs_.emplace(slabs_.end(), budget_, std::max<uint64_t>(pages, 1), page_bytes_);
    held_bytes_ += slab->bytes;
  }
  uint8_t* page = slab->free_pages.back();
  slab->free_pages.pop_back();
  return page;
}

void PagePool::give_back(uint8_t* page) noexcept {
  const auto slab = std::find_if(slabs_.begin(), slabs_.end(), [&](const Slab& candidate) {
    const uint8_t* first = candidate.memory.data();
    return !std::less<>{}(page, first) && std::less<>{}(page, first + candidate.bytes);
  });
  slab->free_pages.push_back(page);  // within the capacity it started with
  if (slab->free_pages.size() == slab->pages) {
    held_bytes_ -= slab->bytes;
    slabs_.erase(slab);
  }
}

StatePools::StatePools(const std::shared_ptr<Budget>& budget, const StateLayout& layout)
    : layout(layout),
      pages(budget, layout.page_bytes(), slab_pages(layout.page_bytes())),
      window_pages(budget, layout.window_page_bytes(), 1),
      carried(budget, layout.carried_bytes(), 1) {}

size_t StatePools::slab_pages(size_t page_bytes) {
  constexpr size_t kSlabBytes = size_t{24} << 20;
  return page_bytes == 0 ? 0 : kSlabBytes / page_bytes;
}

}  // namespace moe
