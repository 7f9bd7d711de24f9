// A gather of eight lanes, made of plain loads. The instruction for it made whole products 1.6
// times slower on Zen 3 and 1.7 on Zen 4, and Intel's microcode for Downfall slows it too.
#pragma once

#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

template <class Index>
inline __m256i gather_eight(const uint32_t* table, const void* words, int part) {
  const auto entry = [&](int lane) {
    return load<int32_t>(table + index_at<Index>(words, lane, part));
  };
  const auto four = [&](int first) {
    __m128i entries = _mm_cvtsi32_si128(entry(first));
    entries = _mm_insert_epi32(entries, entry(first + 1), 1);
    entries = _mm_insert_epi32(entries, entry(first + 2), 2);
    return _mm_insert_epi32(entries, entry(first + 3), 3);
  };
  return _mm256_set_m128i(four(4), four(0));
}

}  // namespace moe::kernels::MOE_ISA
