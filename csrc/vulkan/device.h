// A logical device: its one queue and its pipelines, which any thread may use.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "vulkan/instance.h"
#include "vulkan/shaders.h"

namespace moe::vulkan {

class Device {
 public:
  static constexpr Word kArgumentBytes = 128;  // what every device has for push constants

  Device(std::shared_ptr<const Instance> instance, const PhysicalDevice& hardware);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const Api& api() const { return instance_->api(); }
  VkDevice handle() const { return handle_; }
  const PhysicalDevice& hardware() const { return hardware_; }
  size_t largest_buffer_bytes() const { return hardware_.info.largest_buffer_bytes; }
  VkPipelineLayout layout() const { return layout_; }

  // The first call for a kernel compiles it, which is slow.
  VkPipeline pipeline(const Kernel& kernel);
  void submit(std::span<const VkSubmitInfo> batches);
  // Waits for all that has been submitted.
  void drain() noexcept;

 private:
  VkPipeline compile(const Kernel& kernel) const;

  std::shared_ptr<const Instance> instance_;
  const PhysicalDevice& hardware_;
  VkDevice handle_ = nullptr;
  VkPipelineLayout layout_{};
  std::mutex queue_mutex_;
  VkQueue queue_ = nullptr;
  std::mutex pipeline_mutex_;
  std::map<Kernel, VkPipeline> pipelines_;
};

// Owns a Vulkan handle. The destructor waits for the queue to be idle, since a failure may have
// left work in the queue that uses the handle.
template <class Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(Device& device) : device_(device) {}
  ~Owned() {
    if (handle_ == Handle{}) return;
    device_.drain();
    (device_.api().*kDestroy)(device_.handle(), handle_, nullptr);
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  template <class Create, class Description>
  void create(Create function, const Description& description, const char* action) {
    Handle made{};
    check(function(device_.handle(), &description, nullptr, &made), action);
    handle_ = made;
  }
  const Handle& get() const { return handle_; }

 private:
  Device& device_;
  Handle handle_{};
};

}  // namespace moe::vulkan
