#include "state/page_pool.h"

#include <algorithm>
#include <utility>

namespace moe {

PagePool::Slab::Slab(std::shared_ptr<Budget> budget, size_t pages, size_t page_bytes)
    : charge(std::move(budget), pages * page_bytes, "the next page of sequence state"),
      memory(pages * page_bytes),
      users(pages),
      identities(pages) {
  for (size_t page = pages; page-- > 0;) free_pages.push_back(memory.data() + page * page_bytes);
}

PagePool::PagePool(std::shared_ptr<Budget> budget, size_t page_bytes, size_t slab_pages)
    : budget_(std::move(budget)), page_bytes_(page_bytes), slab_pages_(slab_pages) {}

PagePool::Slab& PagePool::slab_of(const uint8_t* page) const noexcept {
  return *std::prev(slabs_.upper_bound(page))->second;
}

int& PagePool::users_of(const uint8_t* page) const noexcept {
  Slab& slab = slab_of(page);
  return slab.users[(page - slab.memory.data()) / page_bytes_];
}

uint64_t& PagePool::identity_of(const uint8_t* page) const noexcept {
  Slab& slab = slab_of(page);
  return slab.identities[(page - slab.memory.data()) / page_bytes_];
}

uint8_t* PagePool::take_free(const Slab* except) noexcept {
  for (const auto& [address, slab] : slabs_) {
    if (slab.get() == except || slab->free_pages.empty()) continue;
    uint8_t* page = slab->free_pages.back();
    slab->free_pages.pop_back();
    return page;
  }
  return nullptr;
}

uint8_t* PagePool::take() {
  if (used_pages_ == held_pages_) {
    const uint64_t pages =
        std::min<uint64_t>(slab_pages_, budget_->free_bytes() / kSlabDivisor / page_bytes_);
    auto slab = std::make_unique<Slab>(budget_, std::max<uint64_t>(pages, 1), page_bytes_);
    const uint8_t* address = slab->memory.data();
    held_pages_ += slabs_.emplace(address, std::move(slab)).first->second->users.size();
  }
  uint8_t* page = take_free(nullptr);
  users_of(page) = 1;
  identity_of(page) = ++pages_taken_;
  ++used_pages_;
  return page;
}

void PagePool::share(const uint8_t* page) noexcept { ++users_of(page); }

bool PagePool::is_shared(const uint8_t* page) const noexcept { return users_of(page) > 1; }

bool PagePool::holds(const uint8_t* page, uint64_t identity) const noexcept {
  if (slabs_.empty() || page < slabs_.begin()->first) return false;
  const Slab& slab = slab_of(page);
  const size_t index = (page - slab.memory.data()) / page_bytes_;
  return index < slab.users.size() && slab.users[index] > 0 && slab.identities[index] == identity;
}

void PagePool::give_back(uint8_t* page) noexcept {
  if (--users_of(page) > 0) return;
  Slab& slab = slab_of(page);
  slab.free_pages.push_back(page);  // within the capacity it started with
  --used_pages_;
  if (slab.used_pages() == 0) remove(slab);
}

void PagePool::remove(const Slab& slab) noexcept {
  held_pages_ -= slab.users.size();
  slabs_.erase(slab.memory.data());
}

void PagePool::vacate(Slab& slab) {
  const uint8_t* first = slab.memory.data();
  std::vector<uint8_t*> targets(slab.users.size());
  for (size_t index = 0; index < targets.size(); ++index) {
    if (slab.users[index] == 0) continue;
    targets[index] = take_free(&slab);
    users_of(targets[index]) = slab.users[index];
    identity_of(targets[index]) = slab.identities[index];
    std::copy_n(first + index * page_bytes_, page_bytes_, targets[index]);
  }
  for (PageTable* table : tables_) {
    for (uint8_t*& page : table->pages_) {
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(page) - reinterpret_cast<uintptr_t>(first);
      if (offset < targets.size() * page_bytes_) page = targets[offset / page_bytes_];
    }
  }
  remove(slab);
}

void PagePool::compact() {
  for (;;) {
    Slab* emptiest = nullptr;
    for (const auto& [address, slab] : slabs_) {
      const bool others_have_room = slab->users.size() <= held_pages_ - used_pages_;
      if (others_have_room &&
          (emptiest == nullptr || slab->used_pages() < emptiest->used_pages())) {
        emptiest = slab.get();
      }
    }
    if (emptiest == nullptr) return;
    vacate(*emptiest);
  }
}

PageTable::~PageTable() {
  keep(0);
  // One that never had a page may be dropped on any thread.
  if (pages_.capacity() > 0) pool_.tables_.erase(this);
}

void PageTable::keep(size_t count) noexcept {
  for (; pages_.size() > count; pages_.pop_back()) drop(pages_.size() - 1);
}

void PageTable::resize(size_t count) {
  keep(count);
  if (count > pages_.capacity()) {
    pages_.reserve(2 * count);  // well ahead, so that decoding seldom allocates
  }
  if (count > 0) pool_.tables_.insert(this);
  pages_.resize(count);
}

void PageTable::share(const PageTable& source, size_t count) {
  keep(0);
  resize(std::min(count, source.pages_.size()));
  for (size_t index = 0; index < pages_.size(); ++index) {
    pages_[index] = source.pages_[index];
    if (pages_[index] != nullptr) pool_.share(pages_[index]);
  }
}

uint8_t* PageTable::own(size_t index) {
  uint8_t* page = pages_[index];
  if (page != nullptr && !pool_.is_shared(page)) return page;
  pages_[index] = pool_.take();
  if (page != nullptr) {
    std::copy_n(page, pool_.page_bytes(), pages_[index]);
    pool_.give_back(page);
  }
  return pages_[index];
}

void PageTable::drop(size_t index) noexcept {
  if (pages_[index] != nullptr) pool_.give_back(std::exchange(pages_[index], nullptr));
}

StatePools::StatePools(const std::shared_ptr<Budget>& budget, const StateLayout& layout)
    : layout(layout),
      pages(budget, layout.page_bytes(), slab_pages(layout.page_bytes())),
      window_pages(budget, layout.window_page_bytes(), 1),
      carried(budget, layout.carried_bytes(), 1),
      logs(budget, layout.log_bytes(), 1) {}

size_t StatePools::slab_pages(size_t page_bytes) {
  constexpr size_t kSlabBytes = size_t{24} << 20;
  return page_bytes == 0 ? 0 : kSlabBytes / page_bytes;
}

}  // namespace moe
