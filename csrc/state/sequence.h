// The tokens of one sequence and the pages that cache their state, at absolute positions.
//
// Changes are transactions. `begin` makes room past the committed length, a pass writes there,
// and only `commit` makes it count, so dropping a pass at any layer needs no undoing.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "state/page_pool.h"

namespace moe {

class Sequence {
 public:
  explicit Sequence(std::shared_ptr<PagePool> pool) : pool_(std::move(pool)) {}
  ~Sequence() { keep_pages(0); }
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  // Cuts back to `first_position` and stages `tokens` from there.
  void begin(int first_position, std::span<const int32_t> tokens);
  void commit() { length_ = static_cast<int>(tokens_.size()); }

  bool uses(const PagePool& pool) const { return pool_.get() == &pool; }
  int length() const { return length_; }
  // Staged tokens included.
  std::span<const int32_t> tokens() const { return tokens_; }
  std::span<uint8_t* const> pages() const { return pages_; }

 private:
  void keep_pages(size_t count) noexcept;

  std::shared_ptr<PagePool> pool_;
  std::vector<int32_t> tokens_;
  std::vector<uint8_t*> pages_;
  int length_ = 0;
};

}  // namespace moe
