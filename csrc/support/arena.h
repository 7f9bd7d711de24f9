// Hands out aligned pieces of one allocation. Run without memory, it only measures, so the plan
// and the real layout come from the same code.
#pragma once

#include <cstddef>
#include <cstdint>

#include "support/redzones.h"

namespace moe {

class Arena {
 public:
  explicit Arena(uint8_t* base = nullptr) : base_(base) {}

  template <class Item>
  Item* take(size_t count) {
    Item* items = base_ == nullptr ? nullptr : reinterpret_cast<Item*>(base_ + used_);
    used_ += rounded(count * sizeof(Item)) + kRedzoneBytes;
    if (base_ != nullptr) poison(base_ + used_ - kRedzoneBytes, kRedzoneBytes);
    return items;
  }

  size_t used_bytes() const { return used_; }
  static constexpr size_t rounded(size_t bytes) {
    return (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }

 private:
  static constexpr size_t kAlignment = 64;
  uint8_t* base_;
  size_t used_ = 0;
};

// Gives the same scratch bytes to several users that never run at the same time.
class SharedArena {
 public:
  explicit SharedArena(Arena& arena) : start_(arena), arena_(arena) {}

  template <class User>
  void lend_to(User& user) {
    // Under AddressSanitizer nothing is shared, since one user's redzones would cover another's
    // data.
    Arena own = kRedzoneBytes == 0 ? start_ : arena_;
    user.take_scratch(own);
    if (own.used_bytes() > arena_.used_bytes()) arena_ = own;
  }

 private:
  Arena start_;
  Arena& arena_;
};

}  // namespace moe
