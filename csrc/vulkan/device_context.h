// Where one model's programs run on one device. Only the engine thread runs them.
//
// After a first failure a station declines everything, and so the CPU does it.
#pragma once

#include "vulkan/layout.h"

namespace moe::vulkan {

// What the stations of a model report. Any thread may read it.
class Counters {
 public:
  void fail(const char* cause) noexcept;
  void report(moe_statistics& statistics) const;

  Traffic passes;
  Traffic uploads;  // in the background, which no pass waits for
  std::atomic<uint64_t> attention_tokens{0};
  std::atomic<uint64_t> expert_hits{0};
  std::atomic<uint64_t> expert_uploads{0};
  std::atomic<uint64_t> expert_upload_bytes{0};

 private:
  mutable std::mutex mutex_;
  moe_message failure_{};
};

class Station {
 public:
  Station(Device& device, const Inventory& inventory, Counters& counters);

  Stream& stream() { return stream_; }
  Counters& counters() const { return counters_; }
  const Buffer& scratch() const { return scratch_; }
  const Buffer& pinned() const { return pinned_; }

  bool works() const { return !failed_; }
  void fail(const DeviceError& error) noexcept;
  // Returns false if the device fails, or has failed before. Other errors pass through.
  bool attempt(FunctionRef<void()> body);
  // The same, for a body that starts a program and so writes to pinned memory.
  bool begin(const Counts& counts, FunctionRef<void()> body);
  void wait(const Compute& compute);

  template <class Item>
  Item* items(const Port& port) const {
    return reinterpret_cast<Item*>(pinned_.data() + port.pinned_offset);
  }
  Rows rows(const Port& port) const;
  void put(const Compute& compute, const Rows& source, int count, int width,
           const Port& port) const;
  // Whole rows, which must be as far apart as the port's.
  void get(const Compute& compute, const Port& port, int count, const Rows& target) const;

 private:
  Counters& counters_;
  Buffer scratch_;
  Buffer pinned_;
  Stream stream_;
  std::atomic<bool> failed_{false};
};

}  // namespace moe::vulkan
