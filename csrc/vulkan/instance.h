// The system's Vulkan loader, and the devices that it knows.
#pragma once

#include <span>
#include <vector>

#include "vulkan/api.h"

namespace moe::vulkan {

struct Hardware {
  VkPhysicalDevice handle = nullptr;
  moe_device_info info{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  Word queue_family = 0;
};

// The features that the shaders and the streams use, as a chain from `all`.
struct Features {
  Features();
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  VkPhysicalDeviceVulkan12Features second;
  VkPhysicalDeviceVulkan11Features first;
  VkPhysicalDeviceFeatures2 all;
};

class Instance {
 public:
  explicit Instance(const char* loader);
  ~Instance() { api_.DestroyInstance(handle_, nullptr); }
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;

  const Api& api() const { return api_; }
  std::span<const Hardware> hardware() const { return hardware_; }

 private:
  void find_hardware();
  Hardware describe(VkPhysicalDevice handle) const;
  bool find_queue_family(Hardware& hardware) const;
  const char* missing_feature(const Hardware& hardware) const;
  void measure_memory(Hardware& hardware) const;

  VkInstance handle_ = nullptr;
  Api api_;
  std::vector<Hardware> hardware_;
};

}  // namespace moe::vulkan
