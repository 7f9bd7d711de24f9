// Divides the engine thread's time between its two lanes: quick steps, and long ones.
//
// The account is kept for the lane and not for the step, because a reply that needs a mask or a
// draft for each pass is a series of short steps. Between two of those the lane is empty while the
// host answers. If the long lane took every such gap, the reply would get one pass for each block
// of a prompt. So the engine waits a moment for a host that answered promptly the last time.
#pragma once

#include <algorithm>
#include <chrono>

namespace moe {

enum class Lane { kNone, kQuick, kLong };

class TimeShares {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  bool quick_goes_next() const { return owed_.count() >= 0; }

  // Until then the long lane should wait, even though the quick lane is empty.
  Clock::time_point quick_expected_until() const {
    return host_is_prompt_ && quick_goes_next() ? answer_due_ : Clock::time_point::min();
  }

  void on_quick_posted(Clock::time_point posted) { host_is_prompt_ = posted <= answer_due_; }

  // Accounts for one slice of a task. `contended` says whether the other lane had work.
  void charge(Lane lane, Clock::time_point start, Clock::time_point end, float weight,
              bool contended) {
    const Seconds share = Seconds(end - start) / weight;
    if (lane == Lane::kQuick) {
      owed_ = contended ? owed_ - share : std::max(owed_ - share, Seconds(0));
      answer_due_ = end + std::max<Clock::duration>(kLeastPatience, (end - start) / 4);
    } else if (lane == Lane::kLong) {
      // An empty lane saves up no more than two slices, which is enough to make up a late answer.
      owed_ = (contended ? owed_ : std::min(owed_, share)) + share;
    }
  }

 private:
  static constexpr std::chrono::milliseconds kLeastPatience{5};

  Seconds owed_{0};  // to the quick lane; negative if it is owed to the long one
  Clock::time_point answer_due_ = Clock::time_point::min();
  bool host_is_prompt_ = false;
};

}  // namespace moe
