// Float formats. Their "block" is a weight or two, and weight(block, i) widens one exactly.
#pragma once

#include "kernels/strip.h"

namespace moe::kernels::MOE_ISA {

struct Float32 {
  static constexpr char kName[] = "F32";
  static constexpr int kWeights = 1;
  static constexpr Field kFields[] = {{4, 4}};

  static F32 weight(Block block, int /*index*/) { return block.f32(0); }
};

struct Float16 {
  static constexpr char kName[] = "F16";
  static constexpr int kWeights = 1;
  static constexpr Field kFields[] = {{2, 2}};

  static F32 weight(Block block, int /*index*/) { return block.f16(0); }
};

// Read in pairs: a shift or a mask widens either one, with no shuffle.
struct Bfloat16 {
  static constexpr char kName[] = "BF16";
  static constexpr int kWeights = 2;
  static constexpr Field kFields[] = {{4, 4}};

  static F32 weight(Block block, int index) {
    return as<F32>(index == 0 ? block.u32(0) << 16 : block.u32(0) & 0xFFFF0000);
  }
};

}  // namespace moe::kernels::MOE_ISA
