// The account between the engine's lanes, on a simulated clock.
#include "engine/time_shares.h"

#include <cmath>

#include "check.h"

namespace moe::tests {
namespace {

using namespace std::chrono_literals;

struct Spent {
  double quick = 0;
  double prompt = 0;
  double idle = 0;
};

// A prompt runs in blocks. Beside it, the host posts each pass of a reply `gap` after the last.
Spent simulate(TimeShares::Clock::duration gap, float prompt_weight) {
  constexpr auto kPass = 2ms;
  constexpr auto kBlock = 40ms;
  const auto seconds = [](auto span) { return TimeShares::Seconds(span).count(); };
  TimeShares shares;
  Spent spent;
  TimeShares::Clock::time_point now{};
  auto posted = now;
  bool is_queued = false;
  while (now.time_since_epoch() < 60s) {
    if (!is_queued && now < posted && now < shares.quick_expected_until()) {
      const auto until = std::min(posted, shares.quick_expected_until());
      spent.idle += seconds(until - now);
      now = until;
    }
    if (!is_queued && posted <= now) {
      shares.on_quick_posted(posted);
      is_queued = true;
    }
    if (is_queued && shares.quick_goes_next()) {
      shares.charge(Lane::kQuick, now, now + kPass, 1, true);
      spent.quick += seconds(kPass);
      now += kPass;
      posted = now + gap;
      is_queued = false;
    } else {
      shares.charge(Lane::kLong, now, now + kBlock, prompt_weight, is_queued);
      spent.prompt += seconds(kBlock);
      now += kBlock;
    }
  }
  return spent;
}

}  // namespace

void test_time_shares() {
  for (const float weight : {1.0F, 8.0F, 0.125F}) {
    for (const auto gap : {0us, 300us, 4000us}) {
      const Spent spent = simulate(gap, weight);
      check(std::abs(spent.prompt / spent.quick / weight - 1) < 0.05,
            "a reply made of single passes gets its share beside a prompt");
    }
  }
  check(simulate(20ms, 1).idle == 0, "the engine does not wait for a host that is always late");
}

}  // namespace moe::tests
