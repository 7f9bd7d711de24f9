// What a model keeps for each sequence. Blocks take their places in it as they are added.
//
// There are three kinds. Pages hold kPageTokens positions, for good. Window pages do too, until
// every window has slid past them. Carried state is one running summary, which cannot be cut back.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels/kernels.h"
#include "moe.h"
#include "support/function_ref.h"

namespace moe {

inline size_t pages_for(size_t tokens) {
  return (tokens + kernels::kPageTokens - 1) / kernels::kPageTokens;
}

// Part of a page: `runs` runs, each with a slot for every group of `ratio` positions that ends in
// the page.
struct Slots {
  size_t runs;
  size_t slot_bytes;
  int ratio = 1;
  int origin = 0;       // where the first group starts
  int interleaved = 1;  // the bytes of this many slots in a row take turns

  size_t run_bytes() const { return ((kernels::kPageTokens - 1) / ratio + 1) * slot_bytes; }
};

class StateLayout {
 public:
  // Each returns an offset in bytes. With a `window` other than 0, it is in the window pages.
  size_t take_slots(const Slots& slots, int window);
  size_t take_carried_bytes(size_t bytes);
  // For each token of a draft.
  size_t take_log_bytes(size_t bytes);

  size_t page_bytes() const { return page_bytes_; }
  size_t window_page_bytes() const { return window_page_bytes_; }
  size_t carried_bytes() const { return carried_bytes_; }
  size_t log_bytes() const { return log_bytes_; }
  // The longest.
  int window() const { return window_; }
  // Whether a sequence can go on only from some of its lengths.
  bool needs_checkpoints() const { return window_ > 0 || carried_bytes_ > 0; }
  // How far apart the checkpoints are that a sequence keeps for good.
  int checkpoint_tokens() const;

  // Calls back with the ranges of a page that a sequence of this length has written.
  void for_filled_bytes(bool window, int page, int length,
                        FunctionRef<void(size_t begin, size_t end)> body) const;

  // Fills in the figures of a sequence.
  void measure(moe_footprint& footprint) const;

 private:
  struct Region {
    Slots slots;
    size_t offset;
    bool window;
  };

  size_t window_bytes() const;

  std::vector<Region> regions_;
  size_t page_bytes_ = 0;
  size_t window_page_bytes_ = 0;
  size_t carried_bytes_ = 0;
  size_t log_bytes_ = 0;
  int window_ = 0;
};

}  // namespace moe
