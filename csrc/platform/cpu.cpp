#include "platform/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>
#endif

namespace moe::platform {

CpuFeatures cpu_features() {
  CpuFeatures features;
#if defined(__x86_64__)
  unsigned registers[4] = {};
  __get_cpuid(1, &registers[0], &registers[1], &registers[2], &registers[3]);
  features.avx2 = (registers[2] & bit_F16C) != 0 && __builtin_cpu_supports("avx2") &&
                  __builtin_cpu_supports("fma");
  features.avx512_vnni = features.avx2 && __builtin_cpu_supports("avx512f") &&
                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  features.avx512_vbmi = features.avx512_vnni && __builtin_cpu_supports("avx512vbmi");
  // Clang 14's builtin has no name for this one.
  features.avx_vnni =
      features.avx2 &&
      __get_cpuid_count(7, 1, &registers[0], &registers[1], &registers[2], &registers[3]) != 0 &&
      (registers[0] & bit_AVXVNNI) != 0;
#elif defined(__aarch64__) && defined(__linux__)
  features.neon_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  features.sve2_128 = features.neon_dot && (getauxval(AT_HWCAP2) & HWCAP2_SVE2) != 0 &&
                      (prctl(PR_SVE_GET_VL, 0, 0, 0, 0) & PR_SVE_VL_LEN_MASK) == 16;
#elif defined(__aarch64__) && defined(__APPLE__)
  features.neon_dot = true;  // every Arm Mac has it
#elif defined(__aarch64__) && defined(_WIN32)
  features.neon_dot = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0;
#endif
  return features;
}

}  // namespace moe::platform
