// The stream, scratch buffer and staging buffer that one model's programs share on one device. Only
// the engine thread runs programs.
//
// After the device's first failure, the context refuses all work, and the CPU does it instead.
#pragma once

#include "vulkan/layout.h"

namespace moe::vulkan {

// The statistics of all of a model's devices. Any thread may read them.
class Counters {
 public:
  void fail(const char* cause) noexcept;
  void report(moe_statistics& statistics) const;

  QueueCounters passes;
  QueueCounters uploads;  // in the background, which no pass waits for
  std::atomic<uint64_t> attention_tokens{0};
  std::atomic<uint64_t> expert_hits{0};
  std::atomic<uint64_t> expert_uploads{0};
  std::atomic<uint64_t> expert_upload_bytes{0};

 private:
  mutable std::mutex mutex_;
  moe_message failure_{};
};

class DeviceContext {
 public:
  DeviceContext(Device& device, const Requirements& requirements, Counters& counters);

  Stream& stream() { return stream_; }
  Counters& counters() const { return counters_; }
  const Buffer& scratch() const { return scratch_; }
  const Buffer& pinned() const { return pinned_; }

  bool works() const { return !failed_; }
  void fail(const DeviceError& error) noexcept;
  // Returns false if the device fails, or has failed before. Other errors pass through.
  bool attempt(FunctionRef<void()> body);
  // Like `attempt`, for a body that starts a program. It first waits until the staging buffer is
  // free, and writes the counts there.
  bool begin(const Counts& counts, FunctionRef<void()> body);
  void wait(const Compute& compute);

  template <class Item>
  Item* items(const StagedArea& staged) const {
    return reinterpret_cast<Item*>(pinned_.data() + staged.pinned_offset);
  }
  Rows rows(const StagedArea& staged) const;
  void put(const Compute& compute, const Rows& source, int count, int width,
           const StagedArea& staged) const;
  // Copies whole rows, so `target` must have the area's stride.
  void get(const Compute& compute, const StagedArea& staged, int count, const Rows& target) const;

 private:
  Counters& counters_;
  Buffer scratch_;
  Buffer pinned_;
  Stream stream_;
  std::atomic<bool> failed_{false};
};

}  // namespace moe::vulkan
