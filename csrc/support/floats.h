// Whether floats are finite, in a loop that compilers vectorize.
#pragma once

#include <bit>
#include <cstdint>

namespace moe {

inline bool all_finite(const float* values, int count) {
  constexpr uint32_t kExponent = 0x7F800000;
  uint32_t carries = 0;  // a full exponent carries into the sign bit
  for (int i = 0; i < count; ++i) {
    carries |= (std::bit_cast<uint32_t>(values[i]) & kExponent) + (1U << 23);
  }
  return carries >> 31 == 0;
}

}  // namespace moe
