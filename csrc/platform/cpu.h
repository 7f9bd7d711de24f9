// Which instruction sets the CPU and the operating system both support.
#pragma once

namespace moe::platform {

struct CpuFeatures {
  bool avx2 = false;         // with FMA and F16C
  bool avx512_vnni = false;  // with F, BW, DQ and VL
  bool neon_dot = false;
  bool sve2_128 = false;  // with vectors of exactly 128 bits
};

CpuFeatures cpu_features();

}  // namespace moe::platform
