// DFlash 2's selector, which scores a row's best few tokens again, given the token before them.
#pragma once

#include <numeric>

#include "layers/heads/draft_output.h"
#include "layers/operations/products.h"
#include "support/floats.h"

namespace moe {

class Selector {
 public:
  Selector(const moe_selector& description, const Parts& parts)
      : vocabulary_size_(parts.limits.vocabulary_size),
        rank_(description.rank),
        top_k_(std::min(checked_count(description.top_k, "a selector's candidates"),
                        vocabulary_size_)),
        predecessors_(parts.weights.add_matrix(description.predecessors, vocabulary_size_, rank_)),
        successors_(parts.weights.add_matrix(description.successors, vocabulary_size_, rank_)),
        hidden_(parts.weights.add_linear(description.hidden, rank_, parts.limits.hidden_size)) {}

  void take_scratch(Arena& arena) {
    codes_ = Rows(arena, 2, rank_);
    best_ = arena.take<Candidate>(top_k_);
  }

  // Every other token is ruled out. Logits that are not finite are left for the caller to find.
  void select(const Compute& compute, const Activations& hidden, int row, int32_t previous,
              float* logits) const {
    if (!all_finite(logits, vocabulary_size_)) return;
    find_best(logits);
    float* query = codes_[0];
    float* code = codes_[1];
    project(compute, hidden, {row, 1}, {{hidden_, codes_}});
    predecessors_->read_row(previous, code);
    for (int i = 0; i < rank_; ++i) query[i] *= code[i];
    std::fill_n(logits, vocabulary_size_, kRuledOut);
    for (const Candidate& each : std::span(best_, top_k_)) {
      successors_->read_row(each.token, code);
      logits[each.token] = std::inner_product(query, query + rank_, code, each.logit);
    }
  }

 private:
  struct Candidate {
    float logit;
    int32_t token;
  };

  // Keeps a heap whose top is the worst of the best so far, which few tokens get past.
  void find_best(const float* logits) const {
    const auto better = [](Candidate first, Candidate second) {
      return first.logit > second.logit;
    };
    Candidate* end = best_ + top_k_;
    for (int token = 0; token < top_k_; ++token) best_[token] = {logits[token], token};
    std::make_heap(best_, end, better);
    for (int token = top_k_; token < vocabulary_size_; ++token) {
      if (logits[token] <= best_->logit) continue;
      std::pop_heap(best_, end, better);
      end[-1] = {logits[token], token};
      std::push_heap(best_, end, better);
    }
  }

  int vocabulary_size_;
  int rank_;
  int top_k_;
  const Matrix* predecessors_;
  const Matrix* successors_;
  Linear hidden_;

  Rows codes_;
  Candidate* best_ = nullptr;
};

}  // namespace moe
