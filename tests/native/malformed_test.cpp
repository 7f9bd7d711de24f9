// The fuzz target, on inputs that are the same in every run.
#include <array>
#include <cstring>
#include <map>
#include <vector>

#include "check.h"
#include "choices.h"

namespace moe::tests {
namespace {

Fate try_edits(uint32_t seed, std::span<const Edit> edits) {
  std::vector<uint8_t> input(sizeof seed + edits.size_bytes());
  std::memcpy(input.data(), &seed, sizeof seed);
  std::copy_n(reinterpret_cast<const uint8_t*>(edits.data()), edits.size_bytes(),
              input.begin() + sizeof seed);
  return try_input(input);
}

}  // namespace

void test_malformed_input(uint32_t seed) {
  constexpr int kInputs = 40;
  check(try_edits(seed, {}) == Fate::kRan, "plan " + std::to_string(seed) + " runs unedited");
  Choices choices(seed, kTopics);
  std::map<Fate, int> fates;
  for (int input = 0; input < kInputs; ++input) {
    std::vector<Edit> edits(1 + input % 3);
    for (Edit& edit : edits) {
      edit = std::bit_cast<Edit>(std::array{choices.random(), choices.random()});
      edit.index %= 160;  // about as many choices as a topic has
    }
    ++fates[try_edits(choices.random(), edits)];
  }
  check(fates.size() == 3, "some edits are refused, some fail later, and some do no harm");
}

}  // namespace moe::tests
