#include "vulkan/shaders.h"

namespace moe::vulkan {
namespace {

// clang-format off
constexpr Word kProductFewCode[] =
#include "product_few.inc"
;
constexpr Word kProductManyCode[] =
#include "product_many.inc"
;
constexpr Word kNormaliseCode[] =
#include "normalise.inc"
;
constexpr Word kGateCode[] =
#include "gate.inc"
;
constexpr Word kCombineCode[] =
#include "combine.inc"
;
constexpr Word kRotateCode[] =
#include "rotate.inc"
;
constexpr Word kAttendCode[] =
#include "attend.inc"
;
constexpr Word kMergeCode[] =
#include "merge.inc"
;
// clang-format on

}  // namespace

std::span<const Word> code_of(Shader shader) {
  static constexpr std::span<const Word> kCodes[] = {
      kProductFewCode, kProductManyCode, kNormaliseCode, kGateCode,
      kCombineCode,    kRotateCode,      kAttendCode,    kMergeCode};
  return kCodes[static_cast<int>(shader)];
}

}  // namespace moe::vulkan
