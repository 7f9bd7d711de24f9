// The compiled shaders.
#pragma once

#include <array>
#include <span>
#include <tuple>

#include "vulkan/api.h"

namespace moe::vulkan {

// Each is named after its file.
// clang-format off
#define MOE_SHADERS(X) \
  X(product_few) X(product_many) X(integer_few) X(integer_many) X(normalise) X(gate) X(copy) \
  X(settle) X(blend) X(join) X(route) X(sort) X(combine) X(rotate) X(attend) X(merge) \
  X(convolve) X(recur)
// clang-format on

#define MOE_DECLARE(name) name,
enum class Shader { MOE_SHADERS(MOE_DECLARE) };
#undef MOE_DECLARE

// A shader, with the values of its specialisation constants.
struct Kernel {
  Shader shader;
  std::array<Word, 4> constants{};

  bool operator<(const Kernel& other) const {
    return std::tie(shader, constants) < std::tie(other.shader, other.constants);
  }
};

// Empty if the build's glslc was too old for it.
std::span<const Word> code_of(Shader shader);

}  // namespace moe::vulkan
