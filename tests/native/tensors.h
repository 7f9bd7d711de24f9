// Tensors for generated plans. All of them lie in one temporary file of random weights, which
// lasts as long as the process.
#pragma once

#include "choices.h"
#include "moe.h"

namespace moe::tests {

const char* weight_file();

class Tensors {
 public:
  explicit Tensors(const Choices& choices) : choices_(choices) {}

  // In any format that the shape allows.
  moe_tensor matrix(int rows, int columns);
  moe_tensor table(int rows, int columns);  // never transposed
  moe_tensor vector(int length);
  moe_tensor negative_vector(int length);
  moe_tensor zeros_and_ones(int count);     // as I32
  moe_tensor positive_integers(int count);  // as I64, up to 4

 private:
  moe_tensor stored(int rows, int columns, bool transposed);
  moe_tensor edited(moe_tensor tensor);

  Choices choices_;
};

}  // namespace moe::tests
