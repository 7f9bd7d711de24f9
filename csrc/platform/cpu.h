// Which instruction sets the CPU and the operating system both support.
#pragma once

namespace moe::platform {

struct CpuFeatures {
  bool avx2 = false;         // with FMA and F16C
  bool avx_vnni = false;     // with AVX2
  bool avx512_vnni = false;  // with F, BW, DQ and VL
  bool avx512_vbmi = false;  // with all of those
  bool neon_dot = false;
  bool sve2_128 = false;  // with vectors of exactly 128 bits
};

CpuFeatures cpu_features();

}  // namespace moe::platform
