#include "vulkan/device_context.h"

namespace moe::vulkan {

void Counters::fail(const char* cause) noexcept {
  const std::lock_guard lock(mutex_);
  if (failure_.text[0] == 0) set_message(failure_, cause);
}

void Counters::report(moe_statistics& statistics) const {
  statistics.device_submissions = passes.submissions;
  statistics.device_waits = passes.waits;
  statistics.device_wait_seconds = static_cast<double>(passes.wait_nanoseconds) * 1e-9;
  statistics.device_attention_tokens = attention_tokens;
  statistics.device_hits = expert_hits;
  statistics.device_uploads = expert_uploads;
  statistics.device_upload_bytes = expert_upload_bytes;
  const std::lock_guard lock(mutex_);
  statistics.device_error = failure_;
}

DeviceContext::DeviceContext(Device& device, const Requirements& requirements, Counters& counters)
    : device_(device),
      counters_(counters),
      recorder_(device, requirements, counters.passes, counters.shader_times),
      uploader_(device, counters.passes) {}

void DeviceContext::fail(const std::exception& error) noexcept {
  counters_.fail(error.what());
  failed_ = true;
}

bool DeviceContext::attempt(ThreadPool* pool, Pace* pace, FunctionRef<void(Recorder&)> body) {
  if (failed_) return false;
  try {
    recorder_.start(pool, pace);
    body(recorder_);
    recorder_.finish();
    return true;
  } catch (const std::exception& error) {
    // Whatever the cause, the device's caches count on commands that will now never run.
    fail(error);
    recorder_.settle();
    if (dynamic_cast<const DeviceError*>(&error) == nullptr) throw;
    return false;
  }
}

}  // namespace moe::vulkan
