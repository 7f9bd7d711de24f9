// What a model keeps for each sequence. Blocks take their places in it as they are added.
//
// There are three kinds. Pages hold kPageTokens positions, for good. Window pages do too, until
// every window has slid past them. Carried state is one running summary, which cannot be cut back.
#pragma once

#include <cstddef>

#include "moe.h"

namespace moe {

class StateLayout {
 public:
  // Each returns an offset in bytes.
  size_t take_page_bytes(size_t bytes);
  size_t take_window_bytes(size_t bytes, int window);
  size_t take_carried_bytes(size_t bytes);

  size_t page_bytes() const { return page_bytes_; }
  size_t window_page_bytes() const { return window_page_bytes_; }
  size_t carried_bytes() const { return carried_bytes_; }
  // The longest.
  int window() const { return window_; }
  // How far apart the checkpoints are that a sequence keeps for good.
  int checkpoint_tokens() const;

  // Fills in the figures of a sequence.
  void measure(moe_footprint& footprint) const;

 private:
  size_t window_bytes() const;

  size_t page_bytes_ = 0;
  size_t window_page_bytes_ = 0;
  size_t carried_bytes_ = 0;
  int window_ = 0;
};

}  // namespace moe
