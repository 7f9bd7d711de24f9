#include "support/budget.h"

#include <algorithm>
#include <string>

#include "support/error.h"

namespace moe {

// Any one change moves the older loans all the same way, so their order does not matter.
void Budget::share_out() noexcept {
  uint64_t left = free_bytes_;
  for (size_t index = 0; index < loans_.size(); ++index) {
    const uint64_t share = std::min(loans_[index]->most_bytes_, left / (loans_.size() - index));
    loans_[index]->resize_(share);
    left -= share;
  }
}

Charge::Charge(std::shared_ptr<Budget> budget, uint64_t bytes, const char* purpose)
    : budget_(std::move(budget)), bytes_(bytes) {
  const std::lock_guard lock(budget_->mutex_);
  if (bytes > budget_->free_bytes()) {
    throw Error(MOE_OUT_OF_MEMORY, "the memory budget has " +
                                       std::to_string(budget_->free_bytes()) + " bytes left, and " +
                                       purpose + " needs " + std::to_string(bytes) +
                                       "; raise memory=, or close a session or a model");
  }
  budget_->free_bytes_ -= bytes;
  budget_->share_out();
}

Charge::~Charge() {
  const std::lock_guard lock(budget_->mutex_);
  budget_->free_bytes_ += bytes_;
  budget_->share_out();
}

Loan::Loan(std::shared_ptr<Budget> budget, uint64_t most_bytes,
           std::function<void(uint64_t)> resize)
    : budget_(std::move(budget)), most_bytes_(most_bytes), resize_(std::move(resize)) {
  const std::lock_guard lock(budget_->mutex_);
  std::vector<Loan*>& loans = budget_->loans_;
  loans.insert(std::find_if(loans.begin(), loans.end(),
                            [&](const Loan* other) { return other->most_bytes_ > most_bytes; }),
               this);
  budget_->share_out();
}

Loan::~Loan() {
  const std::lock_guard lock(budget_->mutex_);
  resize_(0);
  std::erase(budget_->loans_, this);
  budget_->share_out();
}

}  // namespace moe
