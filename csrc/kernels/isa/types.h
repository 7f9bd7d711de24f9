// Vector types for an instruction set that has defined MOE_LANES. Arithmetic, comparisons and
// shifts come from the compiler's vector extensions, so each set supplies only what they lack.
#pragma once

#include <cstdint>
#include <cstring>

namespace moe::kernels::MOE_ISA {

inline constexpr int kLanes = MOE_LANES;

using F32 = float __attribute__((vector_size(4 * MOE_LANES)));
using I32 = int32_t __attribute__((vector_size(4 * MOE_LANES)));
using U32 = uint32_t __attribute__((vector_size(4 * MOE_LANES)));
using I16 = int16_t __attribute__((vector_size(4 * MOE_LANES)));
using I8 = int8_t __attribute__((vector_size(4 * MOE_LANES)));

// In place of a largest code: the codes are signed and use the whole byte.
inline constexpr int kSignedCodes = -1;

template <class To, class From>
constexpr To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Value>
inline Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
inline void store(void* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}

// `words` has four bytes for each lane, and an index is one part of them.
template <class Index>
inline Index index_at(const void* words, int lane, int part) {
  return load<Index>(static_cast<const uint8_t*>(words) + 4 * lane + part * sizeof(Index));
}

// What a codebook holds at four indices of each lane.
struct Entries {
  U32 items[4];
};

}  // namespace moe::kernels::MOE_ISA
