// The matrix that gives a draft head's logits: the model's, or its own, which may leave out the
// rare tokens to be read sooner.
#pragma once

#include <algorithm>
#include <utility>

#include "layers/operations/parts.h"

namespace moe {

// The matrix's products are scaled, and then become cap * tanh(logit / cap) unless cap is 0.
struct OutputHead {
  const Matrix* matrix;
  float scale;
  float cap;
};

// The logit of a token that is not to be drafted. Logits have to be finite.
inline constexpr float kRuledOut = -1e30F;

class DraftOutput {
 public:
  // Without a description, it is `head`. With one, only its matrix is replaced.
  DraftOutput(const moe_draft_output* description, const Parts& parts, const OutputHead& head)
      : head_(head), vocabulary_size_(parts.limits.vocabulary_size) {
    if (description == nullptr) return;
    const int size = description->size;
    require(size >= 1 && size <= vocabulary_size_ &&
                (size == vocabulary_size_ || description->tokens != nullptr),
            "a draft head's vocabulary must be the model's, or a listed part of it");
    head_.matrix = parts.weights.add_matrix(description->head, size, parts.limits.hidden_size);
    if (description->tokens == nullptr) return;
    step_ = description->tokens_are_offsets != 0 ? 1 : 0;
    const auto in_range = [end = vocabulary_size_, step = step_](std::span<const int64_t> values) {
      int64_t base = 0;
      return std::all_of(values.begin(), values.end(), [&](int64_t value) {
        const int64_t row = std::exchange(base, base + step);
        return value >= -row && value < end - row;
      });
    };
    tokens_ = parts.weights.add_integers(*description->tokens, size, in_range,
                                         "name tokens of the model's vocabulary");
  }

  const OutputHead& head() const { return head_; }
  int size() const { return head_.matrix->rows; }

  void take_scratch(Arena& arena) {
    if (tokens_ != nullptr) own_ = Rows(arena, 1, size());
  }

  // Moves each of a row's `size()` logits to its token's place in the model's vocabulary.
  void spread(float* logits) const {
    if (tokens_ == nullptr) return;
    std::copy_n(logits, size(), own_[0]);
    std::fill_n(logits, vocabulary_size_, kRuledOut);
    for (int row = 0; row < size(); ++row) logits[(*tokens_)[row] + row * step_] = own_[0][row];
  }

 private:
  OutputHead head_;
  int vocabulary_size_;
  const Integers* tokens_ = nullptr;
  int64_t step_ = 0;  // 1 if each of `tokens_` counts from its row
  Rows own_;
};

}  // namespace moe
