// What one model's programs share on one device. Only the engine thread runs programs.
//
// After the device's first failure, the context refuses all work, and the CPU does it instead.
#pragma once

#include "vulkan/recorder.h"

namespace moe::vulkan {

// The statistics of all of a model's devices. Any thread may read them.
class Counters {
 public:
  void fail(const char* cause) noexcept;
  void report(moe_statistics& statistics) const;

  QueueCounters passes;
  QueueCounters uploads;  // in the background, which no pass waits for
  ShaderTimes shader_times;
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

  Device& device() const { return device_; }
  Counters& counters() const { return counters_; }
  // For what a step waits for.
  Uploader& uploader() { return uploader_; }

  bool works() const { return !failed_; }
  void fail(const std::exception& error) noexcept;
  // Runs all that `body` records. Returns false if the device fails, or has failed before. Other
  // errors pass through. Recorder::start explains the pointers.
  bool attempt(ThreadPool* pool, Pace* pace, FunctionRef<void(Recorder&)> body);

 private:
  Device& device_;
  Counters& counters_;
  Recorder recorder_;
  Uploader uploader_;
  std::atomic<bool> failed_{false};
};

}  // namespace moe::vulkan
