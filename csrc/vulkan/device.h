// A logical device: its queues and its pipelines, which any thread may use.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "vulkan/instance.h"
#include "vulkan/shaders.h"

namespace moe::vulkan {

enum class Queue { kCompute, kTransfer };

class Device {
 public:
  static constexpr Word kArgumentBytes = 128;  // what every device has for push constants

  Device(std::shared_ptr<const Instance> instance, const PhysicalDevice& hardware,
         Seconds patience);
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
  void submit(Queue queue, std::span<const VkSubmitInfo> batches);

  // A device that has not finished in this time is stuck. Nothing waits for it again, and nothing
  // of it is destroyed, since it may yet be in use and destroying it could hang.
  Seconds patience() const { return patience_; }
  bool is_stuck() const { return is_stuck_; }
  void give_up() noexcept { is_stuck_ = true; }
  // Waits for all that has been submitted. Returns false if the device is stuck.
  bool drain() noexcept;

 private:
  VkPipeline compile(const Kernel& kernel) const;

  std::shared_ptr<const Instance> instance_;
  const PhysicalDevice& hardware_;
  VkDevice handle_ = nullptr;
  VkPipelineLayout layout_{};
  Seconds patience_;
  std::atomic<bool> is_stuck_{false};
  std::array<std::mutex, 2> queue_mutexes_;
  std::array<VkQueue, 2> queues_{};  // the second is null if the first serves for both
  std::mutex pipeline_mutex_;
  std::map<Kernel, VkPipeline> pipelines_;
};

// Owns a Vulkan handle. The destructor waits for the queues to be idle, since a failure may have
// left work in them that uses the handle.
template <class Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(Device& device) : device_(device) {}
  ~Owned() {
    if (handle_ == Handle{} || !device_.drain()) return;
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
