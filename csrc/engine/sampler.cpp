#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "support/error.h"

namespace moe {
namespace {

// SplitMix64's finaliser.
uint64_t scramble(uint64_t value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

uint64_t hash(uint64_t key, uint64_t index) {
  return scramble(key + (index + 1) * 0x9E3779B97F4A7C15);
}

// Strictly between 0 and 1.
double uniform(uint64_t bits) { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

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
  counts_ = arena.take<int32_t>(size);
  candidates_ = arena.take<Candidate>(size);
}

void Sampler::penalise(const Sampling& sampling, std::span<const int32_t> history) const {
  // Calls apply(score, count) once for each different token.
  const auto for_each_seen = [&](std::span<const int32_t> tokens, auto apply) {
    for (const int32_t token : tokens) ++counts_[token];
    for (const int32_t token : tokens) {
      const int count = std::exchange(counts_[token], 0);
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

// The `count` highest scores, best first. A heap of those so far turns most tokens away at once.
std::span<Sampler::Candidate> Sampler::best(int vocabulary, int count) const {
  const std::span<Candidate> heap(candidates_, std::min(count, vocabulary));
  if (heap.empty()) return heap;
  int token = 0;
  for (Candidate& candidate : heap) candidate = {scores_[token], token}, ++token;
  std::make_heap(heap.begin(), heap.end());
  for (; token < vocabulary; ++token) {
    if (scores_[token] <= heap.front().score) continue;
    std::pop_heap(heap.begin(), heap.end());
    heap.back() = {scores_[token], token};
    std::push_heap(heap.begin(), heap.end());
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

// Applies temperature, top_k, top_p and min_p, in that order. Weights are relative to the best
// token's, which is 1.
std::span<Sampler::Candidate> Sampler::shortlist(const kernels::Kernels& kernels,
                                                 const Sampling& sampling, float largest) const {
  const int vocabulary = sampling.token_limit;
  const float sharpness = std::clamp(1 / sampling.temperature, FLT_MIN, FLT_MAX);
  double total = kernels.exponentials(scores_, vocabulary, largest, sharpness, weights_);

  std::span<Candidate> kept;
  if (sampling.top_k > 0 && sampling.top_k < vocabulary) {
    kept = best(vocabulary, sampling.top_k);
    total = 0;
    for (const Candidate& candidate : kept) total += weights_[candidate.token];
  } else {
    // Tokens this light cannot be in the nucleus even all together, so they need no sorting.
    const auto light = static_cast<float>((1 - sampling.top_p) * total / vocabulary / 2);
    const float least = std::max({light, sampling.min_p, FLT_MIN});
    size_t count = 0;
    for (int token = 0; token < vocabulary; ++token) {
      candidates_[count] = {scores_[token], token};
      count += weights_[token] >= least ? 1 : 0;
    }
    kept = {candidates_, count};
    if (sampling.top_p == 1) return kept;
    std::sort(kept.begin(), kept.end());
  }

  size_t count = 0;
  for (double mass = 0; count < kept.size() && mass < sampling.top_p * total; ++count) {
    const float weight = weights_[kept[count].token];
    if (weight < sampling.min_p) break;
    mass += weight;
  }
  return kept.first(count);
}

Draw Sampler::draw(const kernels::Kernels& kernels, const float* logits, const Sampling& sampling,
                   std::span<const int32_t> history, std::span<const uint32_t> mask) const {
  const int vocabulary = sampling.token_limit;
  std::copy_n(logits, vocabulary, scores_);
  std::fill(scores_ + vocabulary, scores_ + kernels::padded(vocabulary), -INFINITY);

  Draw result;
  double normaliser = 0;
  if (sampling.top_logprobs >= 0) {
    const float largest = kernels.maximum(scores_, vocabulary);
    const double total = kernels.exponentials(scores_, vocabulary, largest, 1, weights_);
    normaliser = largest + std::log(total);
    for (const Candidate& rival : best(vocabulary, sampling.top_logprobs)) {
      result.top[result.top_count++] = {rival.token, static_cast<float>(rival.score - normaliser)};
    }
  }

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
    for (const Candidate& candidate : shortlist(kernels, sampling, largest)) {
      const double weight = weights_[candidate.token];
      const double chance = uniform(hash(key, candidate.token));
      // The waiting time is at least `chance`, which spares nearly every logarithm.
      if (weight == 0 || chance >= least_time * weight) continue;
      if (const double time = -std::log1p(-chance) / weight; time < least_time) {
        least_time = time;
        winner = candidate.token;
      }
    }
  }
  result.chosen.logprob = static_cast<float>(logits[winner] - normaliser);
  return result;
}

}  // namespace moe
