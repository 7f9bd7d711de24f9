// Keeps a block's rows for the tokens of a draft, from which it can redo its carried state for as
// many as were accepted. A snapshot after each token would be many times as large.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

class RowLog {
 public:
  RowLog(const Parts& parts, int width)
      : width_(width), offset_(parts.state.take_log_bytes(sizeof(float) * width)) {}

  void save(const Place& place, const float* values) const {
    if (uint8_t* log = place.sequence->log(place.position)) {
      std::copy_n(values, width_, reinterpret_cast<float*>(log + offset_));
    }
  }

  void load(const Place& place, float* values) const {
    const uint8_t* log = place.sequence->log(place.position);
    std::copy_n(reinterpret_cast<const float*>(log + offset_), width_, values);
  }

 private:
  int width_;
  size_t offset_;
};

}  // namespace moe
