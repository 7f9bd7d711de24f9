#include "state/sequence.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace moe {
namespace {

using kernels::kPageTokens;

// Checkpoints lie at multiples of this, but for marks and the last two lengths.
constexpr int kGridTokens = 64;
// Covers the tokens that run ahead of a reader, and the markup that templates take back.
constexpr int kMarginTokens = 16;
constexpr int kPassesBetweenDrafts = 32;

int shortly_before(int length) {
  return std::max(length - kMarginTokens, 0) / kGridTokens * kGridTokens;
}

// How many new snapshots a growth can hold at once. Each pass writes one at its end, and normally
// recycles the one before its start. So only those count that cannot be recycled.
int new_snapshots(const StateLayout& layout, const moe_growth& growth) {
  const int first = std::max(growth.length - 1, 1);
  const int end = growth.end + growth.draft_count;
  const auto multiples = [&](int step) { return end / step - (first - 1) / step; };
  const auto is_passed = [&](int mark) { return first <= mark && mark <= end; };
  constexpr int kRecentOnGrid = 4;  // near the end with and without drafts, and near the prompt's
  const int on_grid =
      std::min(multiples(kGridTokens), kRecentOnGrid + multiples(layout.checkpoint_tokens()));
  const auto marked = std::count_if(growth.marks, growth.marks + MOE_MARKS, is_passed);
  const int shared = std::clamp(growth.shared_length - growth.length + 2, 0, 2);
  // A pass of several tokens also writes the snapshot one token before its end.
  const bool has_long_pass = growth.whole_length > growth.length + 1 || growth.draft_count > 0;
  return on_grid + static_cast<int>(marked) + shared + (has_long_pass ? 1 : 0);
}

}  // namespace

moe_state_bytes Sequence::measure(const StateLayout& layout, const moe_growth& growth) {
  const int end = growth.end + growth.draft_count;
  const int last_page_start = growth.length / kPageTokens * kPageTokens;
  const size_t copied = growth.shared_length > last_page_start ? 1 : 0;
  const auto new_pages = [&](int held, int wanted) {
    return pages_for(std::max(held, wanted)) - pages_for(held) + copied;
  };
  const size_t pages =
      new_pages(std::max(growth.length, growth.paged_length), std::max(end, growth.whole_length));
  const size_t other = new_pages(growth.length, end) * layout.window_page_bytes() +
                       new_snapshots(layout, growth) * layout.carried_bytes() +
                       growth.draft_count * layout.log_bytes();
  // A slab of pages that comes first may leave this much less of the budget for the others.
  return {pages * layout.page_bytes(), other + other / (PagePool::kSlabDivisor - 1)};
}

Sequence::Sequence(std::shared_ptr<StatePools> pools)
    : pools_(std::move(pools)),
      pages_(pools_->pages),
      window_pages_(pools_->window_pages),
      logs_(pools_->logs) {}

bool Sequence::is_checkpoint(int length) const {
  if (length <= 0 || length > length_) return length == 0;
  const StateLayout& layout = pools_->layout;
  const auto here = [&](const Snapshot& snapshot) {
    return snapshot.length == length && !pools_->has_lost(snapshot.bytes);
  };
  if (layout.carried_bytes() > 0 && std::none_of(snapshots_.begin(), snapshots_.end(), here)) {
    return false;
  }
  if (layout.window() == 0) return true;
  const uint8_t* const* pages = window_pages_.pages().data();
  return std::all_of(pages + std::max(length - layout.window(), 0) / kPageTokens,
                     pages + pages_for(length),
                     [](const uint8_t* page) { return page != nullptr; });
}

int Sequence::last_checkpoint(int length) const {
  length = std::clamp(length, 0, length_);
  while (!is_checkpoint(length)) --length;
  return length;
}

moe_checkpoints Sequence::checkpoints() const {
  moe_checkpoints found{};
  if (!pools_->layout.needs_checkpoints()) return found;
  const int recent = shortly_before(length_);
  found.all_from = length_;
  while (found.all_from > std::min(recent, length_ - 1) && is_checkpoint(found.all_from - 1)) {
    --found.all_from;
  }
  const std::array usual{recent, recent + kGridTokens, shortly_before(landmarks_.prompt_length)};
  static_assert(usual.size() + MOE_MARKS == MOE_OTHER_CHECKPOINTS);
  const auto if_kept = [&](int length) { return is_checkpoint(length) ? length : 0; };
  int32_t* rest = std::transform(usual.begin(), usual.end(), found.others, if_kept);
  std::transform(landmarks_.marks.begin(), landmarks_.marks.end(), rest, if_kept);
  return found;
}

void Sequence::cut_back(int length) noexcept {
  length = last_checkpoint(length);
  // Pages that were taken ahead stay while the sequence only grows.
  if (length < length_ || length == 0) pages_.keep(pages_for(length));
  window_pages_.keep(pages_for(length));
  length_ = length;
  drafts_ = 0;
  tokens_.resize(length);
  if (length == 0) drop_spares();
  for (; !snapshots_.empty() && (snapshots_.back().length > length || length == 0);
       snapshots_.pop_back()) {
    pools_->carried.give_back(snapshots_.back().bytes);
  }
}

void Sequence::share(const Sequence& source, int length) {
  cut_back(0);
  length = source.last_checkpoint(length);
  try {
    tokens_.assign(source.tokens_.begin(), source.tokens_.begin() + length);
    pages_.share(source.pages_, pages_for(length));
    window_pages_.share(source.window_pages_, pages_for(length));
    for (const Snapshot& snapshot : source.snapshots_) {
      if (snapshot.length == 0 || snapshot.length > length) continue;
      snapshots_.push_back(snapshot);
      pools_->carried.share(snapshot.bytes);
    }
  } catch (...) {
    cut_back(0);
    throw;
  }
  length_ = length;
  landmarks_ = source.landmarks_;
}

// Whether this length is to be a checkpoint once the staged tokens are committed.
bool Sequence::keeps(int length) const {
  const auto end = static_cast<int>(tokens_.size());
  if (length == 0 || length >= end - 1) return length > 0;
  if (std::count(landmarks_.marks.begin(), landmarks_.marks.end(), length) > 0) return true;
  return length % kGridTokens == 0 && (length >= shortly_before(end - drafts_) ||
                                       length == shortly_before(landmarks_.prompt_length) ||
                                       length % pools_->layout.checkpoint_tokens() == 0);
}

void Sequence::keep_as_spare(uint8_t* snapshot) noexcept {
  pools_->carried.renew(snapshot);
  spare_snapshots_.push_back(snapshot);
}

// Decoding passes two snapshots back and forth as spares, and so takes no memory.
void Sequence::drop_snapshots() noexcept {
  std::erase_if(snapshots_, [&](const Snapshot& snapshot) {
    if (snapshot.length == length_ || keeps(snapshot.length)) return false;
    if (spare_snapshots_.size() < spare_snapshots_.capacity() &&
        !pools_->carried.is_shared(snapshot.bytes)) {
      keep_as_spare(snapshot.bytes);
    } else {
      pools_->carried.give_back(snapshot.bytes);
    }
    return true;
  });
}

void Sequence::drop_spares() noexcept {
  for (uint8_t* spare : spare_snapshots_) pools_->carried.give_back(spare);
  spare_snapshots_.clear();
  logs_.keep(0);
  passes_to_keep_them_ = 0;
}

void Sequence::drop_window_pages() noexcept {
  const int window = pools_->layout.window();
  const int interval = pools_->layout.checkpoint_tokens();
  const int first_needed = shortly_before(length_) - window;
  for (int page = 0; window > 0 && (page + 1) * kPageTokens <= first_needed; ++page) {
    if (window_pages_.pages()[page] == nullptr) continue;
    const int first = page * kPageTokens;
    const auto reads_it = [&](int length) {
      return first < length && length - window < first + kPageTokens;
    };
    if (!reads_it(shortly_before(landmarks_.prompt_length)) &&
        !reads_it((first / interval + 1) * interval) &&
        std::none_of(landmarks_.marks.begin(), landmarks_.marks.end(), reads_it)) {
      window_pages_.drop(page);
    }
  }
}

void Sequence::stage_snapshots() {
  const auto end = static_cast<int>(tokens_.size());
  snapshots_.reserve(tokens_.capacity() / pools_->layout.checkpoint_tokens() + kRecentSnapshots +
                     MOE_MARKS + 1);
  stretches_.reserve(snapshots_.capacity());
  spare_snapshots_.reserve(kRecentSnapshots + MOE_MARKS);
  drop_snapshots();
  const auto add = [&](int length) {
    const bool has_spare = !spare_snapshots_.empty();
    snapshots_.push_back({length, has_spare ? spare_snapshots_.back() : pools_->carried.take()});
    if (has_spare) spare_snapshots_.pop_back();
  };
  if (snapshots_.empty()) {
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

void Sequence::stage_pages(PageTable& table, size_t page_bytes, int whole_length) {
  if (page_bytes == 0) return;
  const size_t needed = pages_for(tokens_.size());
  table.resize(std::max(needed, pages_for(whole_length)));
  for (size_t page = length_ / kPageTokens; page < table.pages().size(); ++page) table.own(page);
}

void Sequence::stage_logs() {
  if (drafts_ == 0 || pools_->layout.log_bytes() == 0) return;
  passes_to_keep_them_ = kPassesBetweenDrafts;
  logs_.resize(std::max<size_t>(drafts_, logs_.pages().size()));
  for (int index = 0; index < drafts_; ++index) logs_.own(index);
}

void Sequence::begin(std::span<const int32_t> tokens, int drafts, const Landmarks& landmarks,
                     int whole_length) {
  if (std::exchange(landmarks_, landmarks) != landmarks) drop_window_pages();
  const bool holds_more_than_planned = drafts == 0 && passes_to_keep_them_ > 0;
  try {
    stage(tokens, drafts, whole_length);
  } catch (const Error&) {
    if (!holds_more_than_planned) throw;
    stage(tokens, drafts, whole_length);  // the failure has let it go
  }
}

void Sequence::stage(std::span<const int32_t> tokens, int drafts, int whole_length) {
  const StateLayout& layout = pools_->layout;
  try {
    const size_t room = pages_for(length_ + tokens.size()) * kPageTokens;
    if (tokens_.capacity() < room) tokens_.reserve(2 * room);  // so that decoding seldom allocates
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    drafts_ = drafts;
    if (layout.carried_bytes() > 0) stage_snapshots();
    stage_logs();
    if (passes_to_keep_them_ == 0) drop_spares();
    stage_pages(window_pages_, layout.window_page_bytes(), 0);
    stage_pages(pages_, layout.page_bytes(), whole_length);
  } catch (...) {
    cut_back(length_);
    pages_.keep(pages_for(length_));
    drop_spares();
    throw;
  }
}

// The shorter run needs no more snapshots than the longer had, so this takes no memory.
void Sequence::take_back(int length) {
  tokens_.resize(length);
  if (pools_->layout.carried_bytes() == 0) return;
  for (; !snapshots_.empty() && snapshots_.back().length > length_; snapshots_.pop_back()) {
    keep_as_spare(snapshots_.back().bytes);
  }
  const int logged = std::exchange(drafts_, 0);
  stage_snapshots();
  drafts_ = logged;
}

void Sequence::begin_aside(std::span<const int32_t> tokens, const uint8_t* from, uint8_t* to) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  stretches_.assign(1, {length_, static_cast<int>(tokens_.size()), from, to});
  stage_pages(window_pages_, pools_->layout.window_page_bytes(), 0);
  stage_pages(pages_, pools_->layout.page_bytes(), 0);
}

void Sequence::copy_carried(std::span<uint8_t> first_bytes) const {
  if (!first_bytes.empty()) {
    std::copy_n(snapshots_.back().bytes, first_bytes.size(), first_bytes.data());
  }
}

void Sequence::commit() noexcept {
  length_ = static_cast<int>(tokens_.size());
  drafts_ = 0;
  drop_snapshots();
  if (passes_to_keep_them_ == 0 || --passes_to_keep_them_ == 0) drop_spares();
  window_pages_.keep(pages_for(length_));
  drop_window_pages();
}

}  // namespace moe
