// How long each shader runs, by the device's own clock.
#pragma once

#include "vulkan/device.h"

namespace moe::vulkan {

// The totals of all of a model's devices. Any thread may use them.
class ShaderTimes {
 public:
#define MOE_NAME(name) #name,
  static constexpr std::array kNames{MOE_SHADERS(MOE_NAME) "transfers"};
#undef MOE_NAME
  static constexpr size_t kTransfers = kNames.size() - 1;

  void add(size_t kind, double seconds);
  bool report(int index, moe_shader_time& time) const;

  std::atomic<bool> is_on{false};

 private:
  mutable std::mutex mutex_;
  std::array<moe_shader_time, kNames.size()> totals_{};
};

class Timestamps {
 public:
  Timestamps(Device& device, ShaderTimes& times) : device_(device), times_(times), pool_(device) {}

  // Returns false if the next command is not to be timed.
  bool start(VkCommandBuffer commands, size_t kind);
  void stop(VkCommandBuffer commands) const { write(commands, 1); }
  // Every timed command must have finished.
  void collect();

 private:
  static constexpr Word kMostCommands = 1 << 14;

  void write(VkCommandBuffer commands, Word end) const;

  Device& device_;
  ShaderTimes& times_;
  Owned<VkQueryPool, &Api::DestroyQueryPool> pool_;
  std::vector<size_t> kinds_;
};

}  // namespace moe::vulkan
