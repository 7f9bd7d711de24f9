// One thread's batches of commands on one queue. Batches are numbered from 1, and each signals a
// timeline semaphore with its number. Several may go in one submission.
#pragma once

#include <atomic>
#include <deque>

#include "vulkan/device.h"

namespace moe::vulkan {

struct QueueCounters {
  std::atomic<uint64_t> submissions{0};
  std::atomic<uint64_t> waits{0};
  std::atomic<uint64_t> wait_nanoseconds{0};
};

// What a batch waits for before it starts.
struct Signal {
  VkSemaphore semaphore{};
  uint64_t value = 0;
};

class Stream {
 public:
  // A sleeping thread takes tens of microseconds to wake, so a wait spins for this long on either
  // side of the moment at which it is expected to end.
  static constexpr Seconds kSpin{100e-6};

  Stream(Device& device, Queue queue, QueueCounters& traffic);
  ~Stream() { settle(); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  Device& device() const { return device_; }
  // Null between batches.
  VkCommandBuffer commands() const { return commands_; }
  uint64_t last_begun() const { return begun_; }
  uint64_t last_finished() const { return finished_; }

  void begin(Signal after = {});
  // Such a batch holds the queue until `open_gate`.
  void begin_gated() { begin({gate_.get(), begun_ + 1}); }
  void end();
  // Submits the batches that have ended, if there are any.
  void submit();
  void open_gate(uint64_t number);
  Signal signal_of(uint64_t number) const { return {progress_.get(), number}; }
  // Returns how long it took. Without an expected time, it only sleeps.
  Seconds wait(uint64_t number, Seconds expected = {});
  // Opens all gates, and waits for what has been submitted, whatever fails.
  void settle() noexcept;

 private:
  struct Batch {
    VkCommandBuffer commands;
    uint64_t number;
    Signal after;
  };

  bool reaches(uint64_t number, Seconds timeout) const;

  Device& device_;
  Queue queue_;
  QueueCounters& traffic_;
  Owned<VkCommandPool, &Api::DestroyCommandPool> pool_;
  Owned<VkSemaphore, &Api::DestroySemaphore> progress_;
  Owned<VkSemaphore, &Api::DestroySemaphore> gate_;
  std::deque<Batch> batches_;  // by number; a finished one's command buffer is used again
  VkCommandBuffer commands_ = nullptr;
  uint64_t begun_ = 0;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  uint64_t last_gated_ = 0;  // among those submitted
  uint64_t opened_ = 0;
  std::vector<VkTimelineSemaphoreSubmitInfo> values_;
  std::vector<VkSubmitInfo> submission_;
};

}  // namespace moe::vulkan
