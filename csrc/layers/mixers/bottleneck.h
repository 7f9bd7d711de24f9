// A narrow, normalised projection of a block's input, from which its queries are made.
#pragma once

#include "layers/mixers/mixer.h"
#include "layers/operations/parts.h"

namespace moe {

class Bottleneck {
 public:
  Bottleneck(const moe_bottleneck& description, const Parts& parts)
      : limits_(parts.limits),
        size_(description.size),
        down_(parts.weights.add_linear(description.down, size_, limits_.hidden_size)),
        norm_(parts.weights.add_norm(description.norm, size_)) {}

  int size() const { return size_; }
  void take_scratch(Arena& arena) { output_ = Activations(arena, limits_.step_tokens, size_); }
  bool wants_quantized_input() const { return moe::wants_quantized_input({down_}); }

  // The result is written both as floats and quantized.
  const Activations& run(Projector& projector, const Activations& input) const {
    projector.project(input, {{down_, output_.floats}});
    projector.normalise(norm_, output_, size_);
    return output_;
  }

 private:
  const Limits& limits_;
  int size_;
  Linear down_;
  Norm norm_;
  Activations output_;
};

}  // namespace moe
