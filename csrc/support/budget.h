// The bytes that an engine's models may hold between them.
//
// A Charge takes bytes for as long as it lives. What no charge holds is lent to caches, in equal
// shares as far as they can use them, and a new charge takes it back before it returns.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace moe {

class Loan;

class Budget {
 public:
  explicit Budget(uint64_t bytes) : free_bytes_(bytes) {}

  // Bytes that are lent to caches count as free. This never blocks.
  uint64_t free_bytes() const { return free_bytes_.load(); }

 private:
  friend class Charge;
  friend class Loan;

  void share_out() noexcept;

  std::mutex mutex_;
  std::atomic<uint64_t> free_bytes_;
  std::vector<Loan*> loans_;  // in rising order of `most_bytes_`
};

// The constructor may wait for a cache to shrink, so the host's thread must not create a Charge.
class Charge {
 public:
  Charge(std::shared_ptr<Budget> budget, uint64_t bytes, const char* purpose);
  ~Charge();
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  std::shared_ptr<Budget> budget_;
  uint64_t bytes_;
};

class Loan {
 public:
  // `resize` is called from any thread, and returns once the borrower holds no more than the bytes
  // that it is given.
  Loan(std::shared_ptr<Budget> budget, uint64_t most_bytes, std::function<void(uint64_t)> resize);
  ~Loan();
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

 private:
  friend class Budget;

  std::shared_ptr<Budget> budget_;
  uint64_t most_bytes_;
  std::function<void(uint64_t)> resize_;
};

}  // namespace moe
