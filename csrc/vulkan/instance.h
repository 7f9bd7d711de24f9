// The system's Vulkan loader, and the devices that it knows.
#pragma once

#include <span>
#include <vector>

#include "vulkan/api.h"

namespace moe::vulkan {

struct PhysicalDevice {
  VkPhysicalDevice handle = nullptr;
  moe_device_info info{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  Word queue_family = 0;
};

// The features that the shaders and the streams use, as a pNext chain that starts at `all`.
struct Features {
  Features();
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  VkPhysicalDeviceVulkan12Features vulkan12;
  VkPhysicalDeviceVulkan11Features vulkan11;
  VkPhysicalDeviceFeatures2 all;
};

class Instance {
 public:
  explicit Instance(const char* loader);
  ~Instance() { api_.DestroyInstance(handle_, nullptr); }
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;

  const Api& api() const { return api_; }
  std::span<const PhysicalDevice> hardware() const { return hardware_; }

 private:
  void find_hardware();
  PhysicalDevice describe(VkPhysicalDevice handle) const;
  bool find_queue_family(PhysicalDevice& hardware) const;
  const char* missing_feature(const PhysicalDevice& hardware) const;
  void measure_memory(PhysicalDevice& hardware) const;

  VkInstance handle_ = nullptr;
  Api api_;
  std::vector<PhysicalDevice> hardware_;
};

}  // namespace moe::vulkan
