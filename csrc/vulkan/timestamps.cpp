#include "vulkan/timestamps.h"

#include <string_view>

namespace moe::vulkan {

void ShaderTimes::add(size_t kind, double seconds) {
  const std::lock_guard lock(mutex_);
  ++totals_[kind].runs;
  totals_[kind].seconds += seconds;
}

bool ShaderTimes::report(int index, moe_shader_time& time) const {
  if (static_cast<size_t>(index) >= kNames.size()) return false;
  const std::lock_guard lock(mutex_);
  time = totals_[index];
  std::string_view(kNames[index]).copy(time.name, sizeof time.name - 1);
  return true;
}

bool Timestamps::start(VkCommandBuffer commands, size_t kind) {
  if (!times_.is_on || device_.hardware().timestamp_bits == 0 || kinds_.size() == kMostCommands) {
    return false;
  }
  if (pool_.get() == VkQueryPool{}) {
    auto description = blank<VkQueryPoolCreateInfo>(VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO);
    description.queryType = VK_QUERY_TYPE_TIMESTAMP;
    description.queryCount = 2 * kMostCommands;
    pool_.create(device_.api().CreateQueryPool, description, "make a pool of timestamps");
  }
  device_.api().CmdResetQueryPool(commands, pool_.get(), 2 * kinds_.size(), 2);
  kinds_.push_back(kind);
  write(commands, 0);
  return true;
}

void Timestamps::write(VkCommandBuffer commands, Word end) const {
  device_.api().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool_.get(),
                                  2 * (kinds_.size() - 1) + end);
}

void Timestamps::collect() {
  if (kinds_.empty()) return;
  std::vector<uint64_t> ticks(2 * kinds_.size());
  check(device_.api().GetQueryPoolResults(device_.handle(), pool_.get(), 0, ticks.size(),
                                          ticks.size() * sizeof(uint64_t), ticks.data(),
                                          sizeof(uint64_t), VK_QUERY_RESULT_64_BIT),
        "read its timestamps");
  const uint64_t mask = UINT64_MAX >> (64 - device_.hardware().timestamp_bits);
  for (size_t index = 0; index < kinds_.size(); ++index) {
    const auto count = static_cast<double>((ticks[2 * index + 1] - ticks[2 * index]) & mask);
    times_.add(kinds_[index], count * device_.hardware().limits.timestampPeriod * 1e-9);
  }
  kinds_.clear();
}

}  // namespace moe::vulkan
