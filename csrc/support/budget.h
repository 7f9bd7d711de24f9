// The bytes that an engine's models may hold between them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "support/error.h"

namespace moe {

class Budget {
 public:
  explicit Budget(uint64_t bytes) : free_bytes_(bytes) {}

  uint64_t free_bytes() const { return free_bytes_.load(); }

 private:
  friend class Charge;
  std::atomic<uint64_t> free_bytes_;
};

// A share of a budget, given back on destruction.
class Charge {
 public:
  Charge(std::shared_ptr<Budget> budget, uint64_t bytes, const char* purpose)
      : budget_(std::move(budget)), bytes_(bytes) {
    uint64_t free = budget_->free_bytes();
    do {
      if (bytes > free) {
        throw Error(MOE_OUT_OF_MEMORY, "the memory budget has " + std::to_string(free) +
                                           " bytes left, and " + purpose + " needs " +
                                           std::to_string(bytes) +
                                           "; raise memory=, or close a session or a model");
      }
    } while (!budget_->free_bytes_.compare_exchange_weak(free, free - bytes));
  }
  ~Charge() { budget_->free_bytes_ += bytes_; }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  std::shared_ptr<Budget> budget_;
  uint64_t bytes_;
};

}  // namespace moe
