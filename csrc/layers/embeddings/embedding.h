// Turns a token into the first residual.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

class Embedding {
 public:
  Embedding(const moe_network& description, const Parts& parts);

  // Writes the token's embedding to each of `streams` residual streams.
  void read(int32_t token, int streams, float* values) const;
  // The same, with another scale than the model's.
  Embedding scaled(float scale) const {
    Embedding copy = *this;
    copy.scale_ = scale;
    return copy;
  }

 private:
  const Matrix* matrix_;
  float scale_;
};

}  // namespace moe
