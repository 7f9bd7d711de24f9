// Evicts the Expert that the next token is least likely to choose.
//
// Layers come round in a cycle, so the least recently used Expert is often the very next one
// needed. This instead estimates each Expert's share of its own layer's tokens, held or not. The
// estimate ages only when that layer runs, so the place in the cycle does not enter into it.
#include <algorithm>
#include <cmath>

#include "experts/policy.h"

namespace moe {
namespace {

// Half-lives in tokens. On Granite's routes the pair misses 2 to 4% less than the best single one.
constexpr float kShortHalfLife = 2;
constexpr float kLongHalfLife = 32;
constexpr float kShortWeight = 0.3F;
// A pass counts for this many tokens at most, so that one prompt cannot erase the past.
constexpr int kMostTokensPerPass = 8;
// About what an Expert in steady use has. Unused, a favoured one fades like any other.
constexpr float kFavouredShare = 0.25F;

class FrequencyPolicy final : public Policy {
 public:
  explicit FrequencyPolicy(int experts) : shares_(experts), ranks_(experts, INFINITY) {}

  void observe(const Need& need) override {
    const auto age = static_cast<float>(std::min(need.tokens, kMostTokensPerPass));
    const float short_kept = std::exp2(-age / kShortHalfLife);
    const float long_kept = std::exp2(-age / kLongHalfLife);
    auto demand = need.demands.begin();
    for (int key = need.layer.first_key; key < need.layer.first_key + need.layer.count; ++key) {
      // Never quite zero, or the shares would sink into the subnormals, which are slow.
      float share = 1e-20F;
      if (demand != need.demands.end() && demand->key == key) {
        share = static_cast<float>(demand++->tokens) / static_cast<float>(need.tokens);
      }
      Shares& shares = shares_[key];
      shares.recent = share + (shares.recent - share) * short_kept;
      shares.lasting = share + (shares.lasting - share) * long_kept;
      rank_if_held(key);
    }
  }

  void favour(int key) override {
    shares_[key].lasting = std::max(shares_[key].lasting, kFavouredShare);
    rank_if_held(key);
  }

  void add(int key) override {
    ranks_[key] = kShortWeight * shares_[key].recent + (1 - kShortWeight) * shares_[key].lasting;
  }
  void remove(int key) override { ranks_[key] = INFINITY; }

  // A scan, which costs a hundredth of the read that it makes room for.
  int victim(FunctionRef<bool(int)> evictable) override {
    int found = kNone;
    float lowest = INFINITY;
    for (int key = 0; key < static_cast<int>(ranks_.size()); ++key) {
      if (ranks_[key] < lowest && evictable(key)) {
        found = key;
        lowest = ranks_[key];
      }
    }
    return found;
  }

 private:
  struct Shares {
    float recent = 0;
    float lasting = 0;
  };

  void rank_if_held(int key) {
    if (ranks_[key] != INFINITY) add(key);
  }

  std::vector<Shares> shares_;
  std::vector<float> ranks_;  // infinite for an Expert that is not held
};

}  // namespace

std::unique_ptr<Policy> make_frequency_policy(int experts) {
  return std::make_unique<FrequencyPolicy>(experts);
}

}  // namespace moe
