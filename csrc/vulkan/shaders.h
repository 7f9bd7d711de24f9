// The compiled shaders.
#pragma once

#include <array>
#include <span>

#include "vulkan/api.h"

namespace moe::vulkan {

enum class Shader {
  kProductFew,
  kProductMany,
  kNormalise,
  kGate,
  kCombine,
  kRotate,
  kAttend,
  kMerge
};

// A shader, with the values of its specialisation constants.
struct Kernel {
  Shader shader;
  std::array<Word, 3> constants{};

  bool operator<(const Kernel& other) const {
    return shader != other.shader ? shader < other.shader : constants < other.constants;
  }
};

std::span<const Word> code_of(Shader shader);

}  // namespace moe::vulkan
