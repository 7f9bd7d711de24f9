#include "state/layout.h"

#include <algorithm>
#include <utility>

#include "state/sequence.h"
#include "support/arena.h"
#include "support/error.h"

namespace moe {
namespace {

using kernels::kPageTokens;

size_t take(size_t& total, size_t bytes) {
  return std::exchange(total, total + Arena::rounded(bytes));
}

}  // namespace

size_t StateLayout::take_slots(const Slots& slots, int window) {
  require(window >= 0 && window <= 1 << 24, "a window must hold from 1 to 16777216 tokens");
  window_ = std::max(window_, window);
  size_t& total = window > 0 ? window_page_bytes_ : page_bytes_;
  regions_.push_back({slots, take(total, slots.runs * slots.run_bytes()), window > 0});
  return regions_.back().offset;
}

size_t StateLayout::take_carried_bytes(size_t bytes) { return take(carried_bytes_, bytes); }

size_t StateLayout::take_log_bytes(size_t bytes) { return take(log_bytes_, bytes); }

size_t StateLayout::window_bytes() const {
  return (window_ / kPageTokens + 2) * window_page_bytes_;
}

// As close as they can be without taking more memory than the pages between them.
int StateLayout::checkpoint_tokens() const {
  constexpr int kClosest = 256;
  constexpr int kFarthest = 8192;
  int tokens = kClosest;
  while (tokens < kFarthest &&
         tokens / kPageTokens * page_bytes_ < carried_bytes_ + window_bytes()) {
    tokens *= 2;
  }
  return tokens;
}

void StateLayout::for_filled_bytes(bool window, int page, int length,
                                   FunctionRef<void(size_t, size_t)> body) const {
  const int first = page * kPageTokens;
  const int end = std::min(length, first + kPageTokens);
  for (const auto& [slots, offset, windowed] : regions_) {
    if (windowed != window) continue;
    const int last = (end - slots.origin) / slots.ratio * slots.ratio + slots.origin - 1;
    const bool any = last >= std::max(first, slots.origin);
    const size_t filled = any ? ((last - first) / slots.ratio + 1) * slots.slot_bytes : 0;
    // With an origin, no group ends in the first slot of all.
    const size_t skipped = page == 0 && slots.origin > 0 ? slots.slot_bytes : 0;
    if (filled - skipped == slots.run_bytes()) {
      body(offset, offset + slots.runs * filled);
      continue;
    }
    const size_t group_bytes = slots.interleaved * slots.slot_bytes;
    const size_t whole = filled / group_bytes * group_bytes;
    const size_t begun_slots = (filled - whole) / slots.slot_bytes;
    for (size_t run = 0; run < slots.runs; ++run) {
      const size_t start = offset + run * slots.run_bytes();
      body(start + skipped, start + whole);
      for (size_t at = 0; begun_slots > 0 && at < group_bytes; at += slots.interleaved) {
        body(start + whole + at, start + whole + at + begun_slots);
      }
    }
  }
}

void StateLayout::measure(moe_footprint& footprint) const {
  const size_t checkpoint_bytes = carried_bytes_ + window_bytes();
  const size_t pages_apart = checkpoint_tokens() / kPageTokens;
  footprint.page_tokens = kPageTokens;
  footprint.page_bytes = page_bytes_ + (checkpoint_bytes + pages_apart - 1) / pages_apart;
  footprint.bare_page_bytes = page_bytes_;
  footprint.snapshot_bytes = carried_bytes_;
  footprint.window_tokens = window_;
  footprint.step_page_bytes = window_page_bytes_;
  if (!needs_checkpoints()) return;
  footprint.checkpoint_tokens = checkpoint_tokens();
  // The unused pages of a slab are of no use to the other kinds.
  footprint.sequence_bytes = Sequence::kRecentSnapshots * carried_bytes_ + 2 * window_bytes() +
                             Sequence::kRecentPages * window_page_bytes_ +
                             StatePools::slab_pages(page_bytes_) * page_bytes_;
}

}  // namespace moe
