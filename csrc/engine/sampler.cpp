#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "kernels/hash.h"
#include "support/error.h"

namespace moe {
namespace {

using kernels::hash;
using kernels::scramble;

// Strictly between 0 and 1.
double uniform(uint64_t bits) { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

// No token of weight 1 waits longer, since -log(2^-53) is less. The best token has that weight.
constexpr float kLongestWait = 37;

void rule_out(std::span<const uint32_t> mask, std::span<float> scores) {
  for (size_t first = 0; first < scores.size(); first += 32) {
    const std::span<float> run = scores.subspan(first, std::min<size_t>(32, scores.size() - first));
    const uint32_t word = mask[first / 32];
    if (word == UINT32_MAX) continue;
    for (size_t bit = 0; bit < run.size(); ++bit) {
      run[bit] = (word >> bit & 1) != 0 ? run[bit] : -INFINITY;
    }
  }
}

}  // namespace

Sampling::Sampling(const moe_sampling& description, int vocabulary_size)
    : moe_sampling(description) {
  constexpr float kLargestPenalty = 1e30F;  // larger ones could overflow, and cancel into a NaN
  require(temperature >= 0 && top_k >= 0 && top_p > 0 && top_p <= 1 && min_p >= 0 && min_p <= 1 &&
              repetition_penalty > 0 && repetition_penalty <= kLargestPenalty &&
              std::abs(presence_penalty) <= kLargestPenalty &&
              std::abs(frequency_penalty) <= kLargestPenalty && reply_position >= 0 &&
              token_limit >= 1 && token_limit <= vocabulary_size &&
              top_logprobs <= MOE_MAX_TOP_LOGPROBS && bias_count >= 0 && stop_count >= 0,
          "a sampling setting is out of range");
  bias_list.assign(biases, biases + bias_count);
  stop_list.assign(stop_tokens, stop_tokens + stop_count);
  biases = nullptr;
  stop_tokens = nullptr;
  for (const moe_bias& item : bias_list) {
    require(item.token >= 0 && item.token < vocabulary_size && item.bias < INFINITY,
            "a logit bias is out of range");
  }
}

void Sampler::take_scratch(Arena& arena, int vocabulary_size) {
  const size_t size = kernels::padded(vocabulary_size);
  scores_ = arena.take<float>(size);
  weights_ = arena.take<float>(size);
  tokens_ = arena.take<int32_t>(size);
}

void Sampler::penalise(const Sampling& sampling, std::span<const int32_t> history) const {
  // Calls apply(score, count) once for each different token.
  const auto for_each_seen = [&](std::span<const int32_t> tokens, auto apply) {
    int32_t* counts = tokens_;
    for (const int32_t token : tokens) counts[token] = 0;
    for (const int32_t token : tokens) ++counts[token];
    for (const int32_t token : tokens) {
      const int count = std::exchange(counts[token], 0);
      if (count == 0 || token >= sampling.token_limit || scores_[token] == -INFINITY) continue;
      scores_[token] = std::clamp(apply(scores_[token], count), -FLT_MAX, FLT_MAX);
    }
  };
  for (const moe_bias& item : sampling.bias_list) {
    if (item.token >= sampling.token_limit) continue;
    scores_[item.token] = std::min(scores_[item.token] + item.bias, FLT_MAX);
  }
  if (const float penalty = sampling.repetition_penalty; penalty != 1) {
    for_each_seen(history,
                  [&](float score, int) { return score > 0 ? score / penalty : score * penalty; });
  }
  if (sampling.presence_penalty != 0 || sampling.frequency_penalty != 0) {
    const size_t first = std::min<size_t>(sampling.reply_position, history.size());
    for_each_seen(history.subspan(first), [&](float score, int count) {
      return score - sampling.presence_penalty -
             sampling.frequency_penalty * static_cast<float>(count);
    });
  }
}

// Orders tokens best first, and the lower id first among equals.
auto Sampler::better() const {
  return [scores = scores_](int32_t a, int32_t b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  };
}

// The `count` best tokens, in order. A heap of those so far turns most tokens away at once.
std::span<int32_t> Sampler::best(int vocabulary, int count) const {
  const std::span<int32_t> heap(tokens_, std::min(count, vocabulary));
  if (heap.empty()) return heap;
  std::iota(heap.begin(), heap.end(), 0);
  std::make_heap(heap.begin(), heap.end(), better());
  float worst = scores_[heap.front()];
  for (auto token = static_cast<int32_t>(heap.size()); token < vocabulary; ++token) {
    if (scores_[token] <= worst) continue;
    std::pop_heap(heap.begin(), heap.end(), better());
    heap.back() = token;
    std::push_heap(heap.begin(), heap.end(), better());
    worst = scores_[heap.front()];
  }
  std::sort_heap(heap.begin(), heap.end(), better());
  return heap;
}

// Applies temperature, top_k, top_p and min_p, in that order. Weights are relative to the best
// token's, which is 1. Tokens that cannot win the race of `key` may be left out too.
std::span<int32_t> Sampler::shortlist(const kernels::Kernels& kernels, const Sampling& sampling,
                                      float largest, uint64_t key) const {
  const int vocabulary = sampling.token_limit;
  const float sharpness = std::clamp(1 / sampling.temperature, FLT_MIN, FLT_MAX);
  double total = kernels.exponentials(scores_, vocabulary, largest, sharpness, weights_);

  std::span<int32_t> kept;
  if (sampling.top_k > 0 && sampling.top_k < vocabulary) {
    kept = best(vocabulary, sampling.top_k);
    total = 0;
    for (const int32_t token : kept) total += weights_[token];
  } else {
    // Tokens this light cannot be in the nucleus even all together, so they need no sorting.
    const auto light = static_cast<float>((1 - sampling.top_p) * total / vocabulary / 2);
    const float least = std::max({light, sampling.min_p, FLT_MIN});
    const float longest_wait = sampling.top_p == 1 ? kLongestWait : INFINITY;
    kept = {tokens_, kernels.contenders({weights_, vocabulary, least, key, longest_wait}, tokens_)};
    if (sampling.top_p == 1) return kept;
    std::sort(kept.begin(), kept.end(), better());
  }

  size_t count = 0;
  for (double mass = 0; count < kept.size() && mass < sampling.top_p * total; ++count) {
    const float weight = weights_[kept[count]];
    if (weight < sampling.min_p) break;
    mass += weight;
  }
  return kept.first(count);
}

void Sampler::take(const float* values, int vocabulary) const {
  std::copy_n(values, vocabulary, scores_);
  std::fill(scores_ + vocabulary, scores_ + kernels::padded(vocabulary), -INFINITY);
}

// The logarithm of the sum of the scores' exponentials.
double Sampler::normaliser(const kernels::Kernels& kernels, int vocabulary) const {
  const float largest = kernels.maximum(scores_, vocabulary);
  const double total = kernels.exponentials(scores_, vocabulary, largest, 1, weights_);
  return largest + std::log(total);
}

float Sampler::logprob(const kernels::Kernels& kernels, std::span<const float> logits,
                       int32_t token) const {
  const auto vocabulary = static_cast<int>(logits.size());
  take(logits.data(), vocabulary);
  return static_cast<float>(logits[token] - normaliser(kernels, vocabulary));
}

Draw Sampler::draw(const kernels::Kernels& kernels, const float* logits, const float* scores,
                   const Sampling& sampling, std::span<const int32_t> history,
                   std::span<const uint32_t> mask) const {
  const int vocabulary = sampling.token_limit;
  take(logits, vocabulary);

  Draw result;
  double offset = 0;
  if (sampling.top_logprobs >= 0) {
    offset = normaliser(kernels, vocabulary);
    for (const int32_t rival : best(vocabulary, sampling.top_logprobs)) {
      result.top[result.top_count++] = {rival, static_cast<float>(scores_[rival] - offset)};
    }
  }

  if (scores != logits) take(scores, vocabulary);
  if (!mask.empty()) rule_out(mask, {scores_, static_cast<size_t>(vocabulary)});
  penalise(sampling, history);
  const float largest = kernels.maximum(scores_, vocabulary);
  if (largest == -INFINITY) return result;
  int32_t& winner = result.chosen.token;
  if (sampling.temperature == 0) {
    winner = static_cast<int32_t>(std::find(scores_, scores_ + vocabulary, largest) - scores_);
  } else {
    const uint64_t key = hash(scramble(sampling.seed), history.size());
    double least_time = INFINITY;
    for (const int32_t token : shortlist(kernels, sampling, largest, key)) {
      const double weight = weights_[token];
      const double chance = uniform(hash(key, token));
      // The waiting time is at least `chance`, which spares nearly every logarithm.
      if (weight == 0 || chance >= least_time * weight) continue;
      if (const double time = -std::log1p(-chance) / weight; time < least_time) {
        least_time = time;
        winner = token;
      }
    }
  }
  result.chosen.logprob = static_cast<float>(logits[winner] - offset);
  return result;
}

Draw draw_alone(const kernels::Kernels& kernels, const float* logits, const float* scores,
                const moe_sampling& description, std::span<const int32_t> history,
                const uint32_t* mask) {
  // The history and the biases may name padding, past `token_limit`.
  int32_t last = description.token_limit - 1;
  for (const int32_t token : history) {
    require(token >= 0, "a token is outside the vocabulary");
    last = std::max(last, token);
  }
  const Sampling sampling(description, INT32_MAX);
  Sampler sampler;
  Arena measure;
  sampler.take_scratch(measure, last + 1);
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  const auto lines = std::unique_ptr<Line[]>(new Line[measure.used_bytes() / sizeof(Line) + 1]);
  Arena arena(reinterpret_cast<uint8_t*>(lines.get()));
  sampler.take_scratch(arena, last + 1);
  const Draw draw = sampler.draw(kernels, logits, scores, sampling, history,
                                 {mask, mask == nullptr ? 0 : sampling.mask_words()});
  unpoison(lines.get(), arena.used_bytes());
  require(draw.chosen.token >= 0, "logits_processor rules out every token that may come next");
  return draw;
}

}  // namespace moe
