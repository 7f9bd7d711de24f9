#include "state/sequence.h"

#include <algorithm>
#include <utility>

#include "kernels/kernels.h"

namespace moe {
namespace {

using kernels::kPageTokens;

// Checkpoints lie at multiples of this, but for the last two lengths.
constexpr int kGridTokens = 64;
// Covers the tokens that run ahead of a reader, and the markup that templates take back.
constexpr int kMarginTokens = 16;

size_t pages_for(size_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

int shortly_before(int length) {
  return std::max(length - kMarginTokens, 0) / kGridTokens * kGridTokens;
}

void keep_pages(std::vector<uint8_t*>& pages, size_t count, PagePool& pool) noexcept {
  for (; pages.size() > count; pages.pop_back()) {
    if (pages.back() != nullptr) pool.give_back(pages.back());
  }
}

}  // namespace

bool Sequence::is_checkpoint(int length) const {
  const StateLayout& layout = pools_->layout;
  const auto here = [&](const Snapshot& snapshot) { return snapshot.length == length; };
  if (layout.carried_bytes() > 0 && std::none_of(snapshots_.begin(), snapshots_.end(), here)) {
    return false;
  }
  if (layout.window() == 0) return true;
  const uint8_t* const* pages = window_pages_.data();
  return std::all_of(pages + std::max(length - layout.window(), 0) / kPageTokens,
                     pages + pages_for(length),
                     [](const uint8_t* page) { return page != nullptr; });
}

void Sequence::cut_back(int length) noexcept {
  length = std::min(length, length_);
  while (length > 0 && !is_checkpoint(length)) length = (length - 1) / kGridTokens * kGridTokens;
  length_ = length;
  tokens_.resize(length);
  keep_pages(pages_, pages_for(length), pools_->pages);
  keep_pages(window_pages_, pages_for(length), pools_->window_pages);
  for (; !snapshots_.empty() && (snapshots_.back().length > length || length == 0);
       snapshots_.pop_back()) {
    pools_->carried.give_back(snapshots_.back().bytes);
  }
}

// Whether this length is to be a checkpoint once the staged tokens are committed.
bool Sequence::keeps(int length) const {
  const auto end = static_cast<int>(tokens_.size());
  if (length == 0 || length >= end - 1) return length > 0;
  return length % kGridTokens == 0 &&
         (length >= shortly_before(end) || length == shortly_before(prompt_length_) ||
          length % pools_->layout.checkpoint_tokens() == 0);
}

// Decoding passes two snapshots back and forth through the spare, and so takes no memory.
uint8_t* Sequence::drop_snapshots(bool keep_spare) noexcept {
  uint8_t* spare = nullptr;
  std::erase_if(snapshots_, [&](const Snapshot& snapshot) {
    if (snapshot.length == length_ || keeps(snapshot.length)) return false;
    if (keep_spare && spare == nullptr) {
      spare = snapshot.bytes;
    } else {
      pools_->carried.give_back(snapshot.bytes);
    }
    return true;
  });
  return spare;
}

void Sequence::drop_window_pages() noexcept {
  const int window = pools_->layout.window();
  const int interval = pools_->layout.checkpoint_tokens();
  const int first_needed = shortly_before(length_) - window;
  for (int page = 0; window > 0 && (page + 1) * kPageTokens <= first_needed; ++page) {
    const int first = page * kPageTokens;
    const auto reads_it = [&](int length) {
      return first < length && length - window < first + kPageTokens;
    };
    if (window_pages_[page] != nullptr && !reads_it(shortly_before(prompt_length_)) &&
        !reads_it((first / interval + 1) * interval)) {
      pools_->window_pages.give_back(std::exchange(window_pages_[page], nullptr));
    }
  }
}

void Sequence::stage_snapshots() {
  const auto end = static_cast<int>(tokens_.size());
  snapshots_.reserve(tokens_.capacity() / pools_->layout.checkpoint_tokens() + kRecentSnapshots +
                     1);
  stretches_.reserve(snapshots_.capacity());
  uint8_t* spare = drop_snapshots(true);
  const auto add = [&](int length) {
    uint8_t* bytes = spare != nullptr ? std::exchange(spare, nullptr) : pools_->carried.take();
    snapshots_.push_back({length, bytes});
  };
  if (length_ == 0) {
    add(0);
    std::fill_n(snapshots_.back().bytes, pools_->layout.carried_bytes(), 0);
  }
  stretches_.clear();
  for (int length = length_ + 1; length <= end; ++length) {
    if (!keeps(length)) continue;
    const Snapshot before = snapshots_.back();
    add(length);
    stretches_.push_back({before.length, length, before.bytes, snapshots_.back().bytes});
  }
}

void Sequence::begin(std::span<const int32_t> tokens, int prompt_length) {
  const StateLayout& layout = pools_->layout;
  const size_t needed = pages_for(length_ + tokens.size());
  try {
    if (tokens_.capacity() < needed * kPageTokens) {
      // Well ahead, so that decoding does not allocate and no page can be dropped below.
      pages_.reserve(2 * needed);
      window_pages_.reserve(2 * needed);
      tokens_.reserve(2 * needed * kPageTokens);
    }
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    prompt_length_ = prompt_length;
    if (layout.carried_bytes() > 0) stage_snapshots();
    while (layout.window() > 0 && window_pages_.size() < needed) {
      window_pages_.push_back(pools_->window_pages.take());
    }
    while (layout.page_bytes() > 0 && pages_.size() < needed)
      pages_.push_back(pools_->pages.take());
  } catch (...) {
    cut_back(length_);
    throw;
  }
}

void Sequence::commit() noexcept {
  length_ = static_cast<int>(tokens_.size());
  drop_snapshots(false);
  drop_window_pages();
}

}  // namespace moe
