#include "layers/embeddings/embedding.h"

#include <algorithm>

#include "layers/operations/products.h"

namespace moe {

Embedding::Embedding(const moe_network& description, const Parts& parts)
    : matrix_(parts.weights.add_matrix(description.embedding, parts.limits.vocabulary_size,
                                       parts.limits.hidden_size)),
      scale_(description.embedding_scale) {}

Embedding Embedding::replaced(const moe_tensor& matrix, float scale, const Parts& parts) const {
  Embedding copy = *this;
  if (is_present(matrix)) {
    copy.matrix_ = parts.weights.add_matrix(matrix, matrix_->rows, matrix_->columns);
  }
  if (scale != 0) copy.scale_ = scale;
  return copy;
}

void Embedding::read(int32_t token, int streams, float* values) const {
  const int width = matrix_->columns;
  matrix_->read_row(token, values);
  multiply(values, width, scale_);
  std::fill(values + width, values + kernels::padded(width), 0.0F);
  for (int stream = 1; stream < streams; ++stream) {
    std::copy_n(values, width, values + stream * width);
  }
}

}  // namespace moe
