// The hash that sampling draws with, for one 64-bit word or a vector of them.
//
// These are static, since each instruction set compiles them and the linker must not mix those.
#pragma once

#include <cstdint>

namespace moe::kernels {

// SplitMix64's finaliser.
template <class Words>
static Words scramble(Words value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
  value = (value ^ value >> 27) * 0x94D049BB133111EB;
  return value ^ value >> 31;
}

inline constexpr uint64_t kHashStep = 0x9E3779B97F4A7C15;

// The number that SplitMix64 gives at this index, from the seed `key`.
static inline uint64_t hash(uint64_t key, uint64_t index) {
  return scramble(key + (index + 1) * kHashStep);
}

}  // namespace moe::kernels
