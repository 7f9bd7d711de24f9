// The system's Vulkan loader, and the devices that it knows.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "vulkan/api.h"

namespace moe::vulkan {

struct PhysicalDevice {
  VkPhysicalDevice handle = nullptr;
  moe_device_info info{};
  VkPhysicalDeviceLimits limits{};
  VkPhysicalDeviceMemoryProperties memory{};
  Word compute_family = 0;
  Word transfer_family = 0;  // the same, unless the device has a queue for copies alone
  Word timestamp_bits = 0;
  std::vector<const char*> extensions{};  // to enable
};

// The features that the shaders and the streams use, as a pNext chain that starts at `all`.
struct Features {
  explicit Features(bool with_integer_dots);
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR integer_dots;
  VkPhysicalDeviceVulkan12Features vulkan12;
  VkPhysicalDeviceVulkan11Features vulkan11;
  VkPhysicalDeviceFeatures2 all;
};

class Instance {
 public:
  explicit Instance(const char* loader);
  ~Instance() {
    if (!is_leaked_) api_.DestroyInstance(handle_, nullptr);
  }
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;

  const Api& api() const { return api_; }
  std::span<const PhysicalDevice> hardware() const { return hardware_; }
  // For a device that cannot be destroyed, and that the instance must outlive.
  void leak() const { is_leaked_ = true; }

 private:
  void find_hardware();
  PhysicalDevice describe(VkPhysicalDevice handle) const;
  bool find_queue_families(PhysicalDevice& hardware) const;
  const char* missing_feature(const PhysicalDevice& hardware) const;
  bool has_extension(const PhysicalDevice& hardware, const char* name) const;
  bool has_integer_dots(const PhysicalDevice& hardware) const;
  void measure_memory(PhysicalDevice& hardware) const;

  VkInstance handle_ = nullptr;
  Api api_;
  std::vector<PhysicalDevice> hardware_;
  mutable std::atomic<bool> is_leaked_{false};
};

}  // namespace moe::vulkan
