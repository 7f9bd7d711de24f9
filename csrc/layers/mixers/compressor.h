// Turns each complete group of tokens into one cached entry.
//
// The mean of a group is built a token at a time, so what is carried is a few sums and not the
// tokens of the unfinished group.
#pragma once

#include "layers/mixers/mixer.h"
#include "layers/operations/row_cache.h"
#include "layers/operations/row_log.h"

namespace moe {

class Compressor {
 public:
  Compressor(const moe_compressor& description, const Parts& parts);

  int size() const { return size_; }
  int ratio() const { return ratio_; }
  // How many entries the token at this place can see.
  int entries(const Place& place) const { return (place.position + 1 - origin_) / ratio_; }
  const uint8_t* entry(const Place& place, int index) const {
    return cache_.row(*place.sequence, index);
  }

  void take_scratch(Arena& arena);
  bool wants_quantized_input() const;
  // The owning mixer calls these from its own `enter` and `mix`.
  void enter(Projector& projector, const Activations& input) const;
  void mix(const Compute& compute, const Batch& batch) const;
  void replay(const Compute& compute, const Batch& batch) const;

 private:
  // The running means of kRowGroup consecutive channels.
  struct Means {
    kernels::SoftmaxMean current;
    kernels::SoftmaxMean next;
  };

  void add(const Compute& compute, kernels::SoftmaxMean& mean, int row, int slot, int column) const;
  void pool(const Compute& compute, const Segment& segment, int column) const;
  void pool(const Compute& compute, const Batch& batch) const;

  const Limits& limits_;
  int size_;
  int ratio_;
  int origin_;
  int width_;  // of the projections
  Linear value_, gate_;
  const Vector* slot_bias_;
  Norm norm_;
  const Rope& rope_;
  RowCache cache_;
  size_t carried_offset_;
  RowLog value_log_, score_log_;

  Rows values_, scores_, entries_;
};

}  // namespace moe
