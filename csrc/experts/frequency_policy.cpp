// Evicts the Expert whose next use is expected to come last.
//
// Layers come round in a cycle, so the least recently used Expert is often the very next one
// needed. This instead estimates each Expert's share of its own layer's tokens, held or not. Its
// next use is then one token in that many away, plus the part of a cycle until its layer runs.
#include <algorithm>
#include <cmath>

#include "experts/policy.h"

namespace moe {
namespace {

// Half-lives in tokens: one follows the phrase, and the other the subject.
constexpr float kShortHalfLife = 2;
constexpr float kLongHalfLife = 32;
constexpr float kShortWeight = 0.3F;
// A pass counts for this many tokens at most, so that one prompt cannot erase the past.
constexpr int kMostTokensPerPass = 8;
// About what an Expert in steady use has. Unused, a favoured one fades like any other.
constexpr float kFavouredShare = 0.25F;
// Not zero, or the shares would sink into the subnormals, which are slow.
constexpr float kLeastShare = 1e-20F;
constexpr float kNotHeld = -INFINITY;

class FrequencyPolicy final : public Policy {
 public:
  explicit FrequencyPolicy(int experts) : shares_(experts), waits_(experts, kNotHeld) {}

  void observe(const Need& need) override {
    const auto age = static_cast<float>(std::min(need.tokens, kMostTokensPerPass));
    const float short_kept = std::exp2(-age / kShortHalfLife);
    const float long_kept = std::exp2(-age / kLongHalfLife);
    auto demand = need.demands.begin();
    next_key_ = need.layer.first_key + need.layer.count;
    for (int key = need.layer.first_key; key < next_key_; ++key) {
      float share = kLeastShare;
      if (demand != need.demands.end() && demand->key == key) {
        share = static_cast<float>(demand++->tokens) / static_cast<float>(need.tokens);
      }
      Shares& shares = shares_[key];
      shares.recent = share + (shares.recent - share) * short_kept;
      shares.lasting = share + (shares.lasting - share) * long_kept;
      update_if_held(key);
    }
  }

  void favour(int key) override {
    shares_[key].lasting = std::max(shares_[key].lasting, kFavouredShare);
    update_if_held(key);
  }

  void add(int key) override {
    const Shares& shares = shares_[key];
    waits_[key] = 1 / (kShortWeight * shares.recent + (1 - kShortWeight) * shares.lasting);
  }
  void remove(int key) override { waits_[key] = kNotHeld; }

  // A scan, which costs a hundredth of the read that it makes room for.
  int victim(FunctionRef<bool(int)> evictable) override {
    const auto keys = static_cast<int>(waits_.size());
    const float cycles_per_key = 1 / static_cast<float>(keys);
    int found = kNone;
    float longest = kNotHeld;
    // Backwards round the cycle, so that the longest waits tend to come first.
    for (int distance = keys, key = next_key_; distance > 0; --distance) {
      key = (key == 0 ? keys : key) - 1;
      const float wait = waits_[key] + static_cast<float>(distance) * cycles_per_key;
      if (wait > longest && evictable(key)) {
        found = key;
        longest = wait;
      }
    }
    return found;
  }

 private:
  struct Shares {
    float recent = kLeastShare;
    float lasting = kLeastShare;
  };

  void update_if_held(int key) {
    if (waits_[key] != kNotHeld) add(key);
  }

  std::vector<Shares> shares_;
  std::vector<float> waits_;  // in tokens
  int next_key_ = 0;          // the first of the layer that runs next
};

}  // namespace

std::unique_ptr<Policy> make_frequency_policy(int experts) {
  return std::make_unique<FrequencyPolicy>(experts);
}

}  // namespace moe
