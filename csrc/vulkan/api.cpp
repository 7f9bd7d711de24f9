#include "vulkan/api.h"

namespace moe::vulkan {

void check(VkResult result, const char* action) {
  if (result >= VK_SUCCESS) return;
  const auto failure = [&](const std::string& cause, bool out_of_memory = false) {
    return DeviceError(std::string("Vulkan could not ") + action + ": " + cause, out_of_memory);
  };
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY:
      throw failure("the driver is out of host memory", true);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
    case VK_ERROR_TOO_MANY_OBJECTS:
    case VK_ERROR_MEMORY_MAP_FAILED:
      throw failure("the device is out of memory", true);
    case VK_ERROR_DEVICE_LOST:
      throw failure("the device was lost");
    case VK_ERROR_INCOMPATIBLE_DRIVER:
    case VK_ERROR_INITIALIZATION_FAILED:
      throw failure("no driver is installed, or none of them works here");
    default:
      throw failure("error " + std::to_string(result));
  }
}

}  // namespace moe::vulkan
