// AVX2 with AVX-VNNI, which recent Intel desktops have in place of AVX-512.
#pragma once

#include "kernels/isa/x86_256.h"

namespace moe::kernels::MOE_ISA {

inline I32 add_dots(I32 sums, U32 codes, I32 inputs) {
  return as<I32>(
      _mm256_dpbusd_avx_epi32(as<__m256i>(sums), as<__m256i>(codes), as<__m256i>(inputs)));
}

}  // namespace moe::kernels::MOE_ISA

#include "kernels/isa/x86_vnni.h"
