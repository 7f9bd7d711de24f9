// One thread's work on a device: its command buffers, its submissions, and its waits, which sleep.
#pragma once

#include <atomic>

#include "support/function_ref.h"
#include "vulkan/device.h"

namespace moe::vulkan {

struct QueueCounters {
  std::atomic<uint64_t> submissions{0};
  std::atomic<uint64_t> waits{0};
  std::atomic<uint64_t> wait_nanoseconds{0};
};

class Stream {
 public:
  Stream(Device& device, QueueCounters& traffic);
  ~Stream() { settle(); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  Device& device() const { return device_; }
  VkCommandBuffer allocate();
  // The commands see all earlier writes, and the host sees theirs once it has waited.
  void record(VkCommandBuffer commands, FunctionRef<void()> body) const;
  // Later commands see the writes of earlier ones.
  void barrier(VkCommandBuffer commands) const;

  // `gated` goes in the same submission, and starts at `open_gate`. Until then it holds the queue.
  void submit(VkCommandBuffer first, VkCommandBuffer gated = nullptr);
  void open_gate();
  // Waits for all submitted work, except a gated command buffer whose gate is still shut.
  void wait();
  // Opens the gate and waits, whatever fails.
  void settle() noexcept;

 private:
  Device& device_;
  QueueCounters& traffic_;
  Owned<VkCommandPool, &Api::DestroyCommandPool> pool_;
  Owned<VkSemaphore, &Api::DestroySemaphore> progress_;
  Owned<VkSemaphore, &Api::DestroySemaphore> gate_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  bool gate_is_shut_ = false;
};

}  // namespace moe::vulkan
