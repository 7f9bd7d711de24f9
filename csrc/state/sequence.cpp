#include "state/sequence.h"

#include "kernels/kernels.h"
#include "support/error.h"

namespace moe {
namespace {

size_t pages_for(size_t tokens) {
  return (tokens + kernels::kPageTokens - 1) / kernels::kPageTokens;
}

}  // namespace

void Sequence::begin(int first_position, std::span<const int32_t> tokens) {
  require(first_position <= length_, "an entry starts past the end of its sequence");
  length_ = first_position;
  const size_t needed = pages_for(first_position + tokens.size());
  if (pages_.capacity() < needed) {
    // Well ahead, so that decoding does not allocate and no page can be dropped below.
    tokens_.reserve(2 * needed * kernels::kPageTokens);
    pages_.reserve(2 * needed);
  }
  tokens_.resize(first_position);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  keep_pages(needed);
  try {
    while (pages_.size() < needed) pages_.push_back(pool_->take());
  } catch (...) {
    keep_pages(pages_for(length_));
    throw;
  }
}

void Sequence::keep_pages(size_t count) noexcept {
  for (; pages_.size() > count; pages_.pop_back()) pool_->give_back(pages_.back());
}

}  // namespace moe
