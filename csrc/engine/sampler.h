// Draws a token from a row of logits.
//
// The draw is a race: each candidate gets an exponential waiting time, hashed from the seed, the
// position and its id, and the least time per unit of probability wins. So it depends on nothing
// else, and two models with similar distributions mostly draw the same token.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "engine/events.h"
#include "kernels/kernels.h"
#include "support/arena.h"

namespace moe {

// A checked copy of moe_sampling that owns its lists.
struct Sampling : moe_sampling {
  Sampling(const moe_sampling& description, int vocabulary_size);

  bool stops_at(int32_t token) const {
    return std::find(stop_list.begin(), stop_list.end(), token) != stop_list.end();
  }

  size_t mask_words() const { return (static_cast<size_t>(token_limit) + 31) / 32; }

  std::vector<moe_bias> bias_list;
  std::vector<int32_t> stop_list;
};

class Sampler {
 public:
  void take_scratch(Arena& arena, int vocabulary_size);

  float logprob(const kernels::Kernels& kernels, std::span<const float> logits,
                int32_t token) const;

  // The draw is from `scores`, which are usually the logits themselves.
  // `logits` must be finite, and `history` is every token before the one to draw. `mask` is empty,
  // or has a bit for each token. The token is -1 if it and the biases rule out every candidate.
  Draw draw(const kernels::Kernels& kernels, const float* logits, const float* scores,
            const Sampling& sampling, std::span<const int32_t> history,
            std::span<const uint32_t> mask) const;

 private:
  void take(const float* values, int vocabulary) const;
  double normaliser(const kernels::Kernels& kernels, int vocabulary) const;
  void penalise(const Sampling& sampling, std::span<const int32_t> history) const;
  auto better() const;
  std::span<int32_t> best(int vocabulary, int count) const;
  std::span<int32_t> shortlist(const kernels::Kernels& kernels, const Sampling& sampling,
                               float largest, uint64_t key) const;

  float* scores_ = nullptr;
  float* weights_ = nullptr;
  int32_t* tokens_ = nullptr;  // each token's count for the penalties, and then the candidates
};

// For moe_draw, with scratch of its own. Throws if no token may be drawn.
Draw draw_alone(const kernels::Kernels& kernels, const float* logits, const float* scores,
                const moe_sampling& description, std::span<const int32_t> history,
                const uint32_t* mask);

}  // namespace moe
