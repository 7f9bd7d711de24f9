// AVX-512 F, BW, DQ and VL with VNNI.
#pragma once

#include "kernels/isa/x86_512.h"
#include "kernels/isa/x86_gather.h"

namespace moe::kernels::MOE_ISA {

template <class Index>
inline U32 gather(const uint32_t* table, const void* words, int part) {
  const __m256i low = gather_eight<Index>(table, words, part);
  const __m256i high = gather_eight<Index>(table, static_cast<const uint32_t*>(words) + 8, part);
  return as<U32>(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/gathered_codebooks.h"
