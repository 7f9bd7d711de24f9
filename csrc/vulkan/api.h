// The Vulkan functions that the backend calls. They are looked up at run time, so that one build
// works with a driver and without.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <chrono>
#include <cstdint>

#include "support/error.h"

namespace moe::vulkan {

using Seconds = std::chrono::duration<double>;
using Address = uint64_t;
using Word = uint32_t;
#include "vulkan/shaders/interface.h"

// clang-format off
#define MOE_VULKAN_FUNCTIONS(X) \
  X(DestroyInstance) X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
  X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
  X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
  X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) \
  X(CreateFence) X(DestroyFence) X(WaitForFences) \
  X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
  X(CmdResetQueryPool) X(CmdWriteTimestamp) \
  X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
  X(CreateComputePipelines) X(DestroyPipeline) \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
  X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) \
  X(CreateSemaphore) X(DestroySemaphore) X(SignalSemaphore) X(WaitSemaphores) \
  X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
  X(BeginCommandBuffer) X(EndCommandBuffer) X(CmdPipelineBarrier) X(CmdCopyBuffer) \
  X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdFillBuffer)
// clang-format on

struct Api {
#define MOE_DECLARE(name) PFN_vk##name name = nullptr;
  MOE_VULKAN_FUNCTIONS(MOE_DECLARE)
#undef MOE_DECLARE
};

// The device has failed. The host is unharmed, so the CPU can do the work instead.
class DeviceError final : public Error {
 public:
  explicit DeviceError(std::string message, bool out_of_memory = false)
      : Error(MOE_BACKEND_FAILED, std::move(message)), out_of_memory_(out_of_memory) {}

  bool out_of_memory() const { return out_of_memory_; }

 private:
  bool out_of_memory_;
};

// `action` completes "Vulkan could not ...".
void check(VkResult result, const char* action);

template <class Structure>
Structure blank(VkStructureType type, void* next = nullptr) {
  Structure structure{};
  structure.sType = type;
  structure.pNext = next;
  return structure;
}

inline uint64_t nanoseconds(Seconds time) { return static_cast<uint64_t>(time.count() * 1e9); }

// Enough for any device's buffer offsets and for its widest loads.
constexpr size_t aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

constexpr Word parts_of(size_t count, size_t part) {
  return static_cast<Word>((count + part - 1) / part);
}

}  // namespace moe::vulkan
