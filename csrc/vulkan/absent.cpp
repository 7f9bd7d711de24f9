// Stands in for the backend in a build without the Vulkan headers or glslc.
#include "vulkan/backend.h"

namespace moe::vulkan {
namespace {

[[noreturn]] void refuse() { throw Error(MOE_BACKEND_FAILED, "this build has no Vulkan backend"); }

}  // namespace

bool is_built() { return false; }

std::shared_ptr<Driver> open_driver(const char* /*loader*/) { refuse(); }

moe_device_needs measure(Network& /*network*/, const ExpertCatalog& /*catalog*/,
                         const moe_device_share& /*share*/) {
  refuse();
}

}  // namespace moe::vulkan
