// A cached row for each position, or for each group of positions, that can be read on its own.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

class RowCache {
 public:
  // With a `window`, only the rows of that many last positions are kept.
  RowCache(const Parts& parts, int width, int ratio = 1, int window = 0)
      : kv_(parts.kv),
        row_bytes_(kv_.row_bytes(width)),
        ratio_(ratio),
        origin_(ratio > 1 ? parts.origin : 0),
        windowed_(window > 0),
        offset_(parts.state.take_slots({1, row_bytes_, ratio, origin_}, window)) {}

  const kernels::KvFormat& format() const { return kv_; }
  size_t page_offset() const { return offset_; }
  size_t row_bytes() const { return row_bytes_; }

  // A group's row is in the page of its last position, so that the two come and go together.
  uint8_t* row(const Sequence& sequence, int index) const {
    const int position = (index + 1) * ratio_ - 1 + origin_;
    return sequence.pages(windowed_)[position / kernels::kPageTokens] + offset_ +
           position % kernels::kPageTokens / ratio_ * row_bytes_;
  }

  void store(const Sequence& sequence, int index, const float* values, int width,
             int first_column = 0) const {
    kv_.narrow(values, width, row(sequence, index) + kv_.row_bytes(first_column));
  }

 private:
  const kernels::KvFormat& kv_;
  size_t row_bytes_;
  int ratio_;
  int origin_;
  bool windowed_;
  size_t offset_;
};

}  // namespace moe
