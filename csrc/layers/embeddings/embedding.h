// Turns a token into the first residual.
#pragma once

#include "layers/operations/parts.h"

namespace moe {

class Embedding {
 public:
  Embedding(const moe_network& description, const Parts& parts);

  // Writes the token's embedding to each of `streams` residual streams.
  void read(int32_t token, int streams, float* values) const;
  // The same, with a draft head's own matrix if it has one, and its own scale unless that is 0.
  Embedding replaced(const moe_tensor& matrix, float scale, const Parts& parts) const;

 private:
  const Matrix* matrix_;
  float scale_;
};

}  // namespace moe
