#include "vulkan/device_context.h"

#include <utility>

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
    : counters_(counters),
      scratch_(device, requirements.scratch_bytes, Buffer::Side::kDevice),
      pinned_(device, requirements.pinned_bytes, Buffer::Side::kHost),
      stream_(device, counters.passes) {}

void DeviceContext::fail(const DeviceError& error) noexcept {
  counters_.fail(error.what());
  failed_ = true;
}

bool DeviceContext::attempt(FunctionRef<void()> body) {
  if (failed_) return false;
  try {
    body();
    return true;
  } catch (const DeviceError& error) {
    fail(error);
    stream_.settle();
    return false;
  } catch (...) {
    stream_.settle();
    throw;
  }
}

bool DeviceContext::begin(const Counts& counts, FunctionRef<void()> body) {
  return attempt([&] {
    stream_.wait();  // a mixture whose CPU part threw has left its program running
    *items<Counts>(Layout::kCounts) = counts;
    body();
  });
}

void DeviceContext::wait(const Compute& compute) {
  compute.pool.rest();
  stream_.wait();
  // Vulkan lets a wait succeed on a lost device, whose results are then stale.
  if (std::exchange(items<Counts>(Layout::kCounts)->done, 0) == 0) {
    check(VK_ERROR_DEVICE_LOST, "finish its work");
  }
}

Rows DeviceContext::rows(const StagedArea& staged) const {
  Rows view;
  view.values = items<float>(staged);
  view.stride = staged.stride();
  return view;
}

void DeviceContext::put(const Compute& compute, const Rows& source, int count, int width,
                        const StagedArea& staged) const {
  const Rows target = rows(staged);
  compute.pool.for_rows(count, [&](int row) { std::copy_n(source[row], width, target[row]); });
}

void DeviceContext::get(const Compute& compute, const StagedArea& staged, int count,
                        const Rows& target) const {
  const Rows source = rows(staged);
  const size_t width = staged.stride() - Rows::stride_for(0);  // without the gap between rows
  compute.pool.for_rows(count, [&](int row) { std::copy_n(source[row], width, target[row]); });
}

}  // namespace moe::vulkan
