#include "vulkan/shaders.h"

namespace moe::vulkan {
namespace spirv {
#include "shader_codes.inc"
}  // namespace spirv

std::span<const Word> code_of(Shader shader) {
#define MOE_CODE(name) spirv::name,
  static constexpr std::span<const Word> kCodes[] = {MOE_SHADERS(MOE_CODE)};
#undef MOE_CODE
  return kCodes[static_cast<int>(shader)];
}

}  // namespace moe::vulkan
