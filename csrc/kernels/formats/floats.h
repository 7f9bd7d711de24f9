// Float formats. Their "block" is a few weights, and weight(block, i) widens one exactly.
#pragma once

#include "kernels/strip.h"

namespace moe::kernels::MOE_ISA {

struct Float32 {
  static constexpr char kName[] = "F32";
  static constexpr int kWeights = 1;
  static constexpr bool kScaled = false;
  static constexpr Field kFields[] = {{4, 4}};

  static F32 weight(Block block, int /*index*/) { return block.f32(0); }
};

struct Float16 {
  static constexpr char kName[] = "F16";
  static constexpr int kWeights = 1;
  static constexpr bool kScaled = false;
  static constexpr Field kFields[] = {{2, 2}};

  static F32 weight(Block block, int /*index*/) { return block.f16(0); }
};

// Read in pairs: a shift or a mask widens either one, with no shuffle.
struct Bfloat16 {
  static constexpr char kName[] = "BF16";
  static constexpr int kWeights = 2;
  static constexpr bool kScaled = false;
  static constexpr Field kFields[] = {{4, 4}};

  static F32 weight(Block block, int index) {
    return as<F32>(index == 0 ? block.u32(0) << 16 : block.u32(0) & 0xFFFF0000);
  }
};

// E4M3, whose scales come in a tensor of their own.
struct Fp8 {
  static constexpr char kName[] = "FP8";
  static constexpr int kWeights = 4;
  static constexpr bool kScaled = true;
  static constexpr Field kFields[] = {{4, 2}};

  // In float16's fields the value is this many times too small. Converting from there is fast for
  // subnormals too, which in float32's fields slow some CPUs a hundredfold.
  static constexpr float kUnit = 256;

  static F32 weight(Block block, int index) {
    const auto pairs = as<I16>(block.u32(0));
    return widen_f16(as<U32>((index % 2 == 0 ? pairs << 8 : pairs) >> 1) & 0xBF80BF80, index / 2);
  }
};

}  // namespace moe::kernels::MOE_ISA
