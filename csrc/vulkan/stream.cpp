#include "vulkan/stream.h"

#include <chrono>

namespace moe::vulkan {
namespace {

struct Scope {
  VkPipelineStageFlags stages;
  VkAccessFlags accesses;
};

constexpr Word kWorkStages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr Scope kWrites{kWorkStages, VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT};
constexpr Scope kUses{kWorkStages,
                      kWrites.accesses | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT};
constexpr Scope kAllWrites{kWorkStages | VK_PIPELINE_STAGE_HOST_BIT,
                           kWrites.accesses | VK_ACCESS_HOST_WRITE_BIT};
constexpr Scope kHostReads{VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT};

void order(const Api& api, VkCommandBuffer commands, Scope before, Scope after) {
  auto barrier = blank<VkMemoryBarrier>(VK_STRUCTURE_TYPE_MEMORY_BARRIER);
  barrier.srcAccessMask = before.accesses;
  barrier.dstAccessMask = after.accesses;
  api.CmdPipelineBarrier(commands, before.stages, after.stages, 0, 1, &barrier, 0, nullptr, 0,
                         nullptr);
}

}  // namespace

Stream::Stream(Device& device, QueueCounters& traffic)
    : device_(device), traffic_(traffic), pool_(device), progress_(device), gate_(device) {
  auto pool = blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
  pool.flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT;
  pool.queueFamilyIndex = device.hardware().queue_family;
  pool_.create(device.api().CreateCommandPool, pool, "make a command pool");
  auto type = blank<VkSemaphoreTypeCreateInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO);
  type.semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE;
  const auto timeline =
      blank<VkSemaphoreCreateInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type);
  progress_.create(device.api().CreateSemaphore, timeline, "make a semaphore");
  gate_.create(device.api().CreateSemaphore, timeline, "make a semaphore");
}

VkCommandBuffer Stream::allocate() {
  auto wanted = blank<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
  wanted.commandPool = pool_.get();
  wanted.commandBufferCount = 1;
  VkCommandBuffer commands = nullptr;
  check(device_.api().AllocateCommandBuffers(device_.handle(), &wanted, &commands),
        "make a command buffer");
  return commands;
}

void Stream::record(VkCommandBuffer commands, FunctionRef<void()> body) const {
  const Api& api = device_.api();
  const auto start = blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
  check(api.BeginCommandBuffer(commands, &start), "record commands");
  order(api, commands, kAllWrites, kUses);
  body();
  order(api, commands, kWrites, kHostReads);
  check(api.EndCommandBuffer(commands), "record commands");
}

void Stream::barrier(VkCommandBuffer commands) const {
  order(device_.api(), commands, kWrites, kUses);
}

// A batch is numbered by the value that it signals, and a gated one waits for that number too.
void Stream::submit(VkCommandBuffer first, VkCommandBuffer gated) {
  const VkCommandBuffer commands[] = {first, gated};
  const uint64_t numbers[] = {submitted_ + 1, submitted_ + 2};
  const VkPipelineStageFlags stages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  VkTimelineSemaphoreSubmitInfo values[2];
  VkSubmitInfo batches[2];
  const Word count = gated != nullptr ? 2 : 1;
  for (Word index = 0; index < count; ++index) {
    values[index] = {VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                     nullptr,
                     index,
                     &numbers[index],
                     1,
                     &numbers[index]};
    batches[index] = {VK_STRUCTURE_TYPE_SUBMIT_INFO,
                      &values[index],
                      index,
                      &gate_.get(),
                      &stages,
                      1,
                      &commands[index],
                      1,
                      &progress_.get()};
  }
  device_.submit({batches, count});
  submitted_ += count;
  gate_is_shut_ = gated != nullptr;
  ++traffic_.submissions;
}

void Stream::open_gate() {
  if (!gate_is_shut_) return;
  auto signal = blank<VkSemaphoreSignalInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO);
  signal.semaphore = gate_.get();
  signal.value = submitted_;
  check(device_.api().SignalSemaphore(device_.handle(), &signal), "start waiting work");
  gate_is_shut_ = false;
}

void Stream::wait() {
  const uint64_t number = submitted_ - (gate_is_shut_ ? 1 : 0);
  if (number == finished_) return;
  auto wanted = blank<VkSemaphoreWaitInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO);
  wanted.semaphoreCount = 1;
  wanted.pSemaphores = &progress_.get();
  wanted.pValues = &number;
  const auto start = std::chrono::steady_clock::now();
  VkResult result = VK_TIMEOUT;
  while (result == VK_TIMEOUT) {
    result = device_.api().WaitSemaphores(device_.handle(), &wanted, UINT64_MAX);
  }
  const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - start;
  ++traffic_.waits;
  traffic_.wait_nanoseconds += spent.count();
  check(result, "finish its work");
  finished_ = number;
}

void Stream::settle() noexcept {
  moe_message ignored;
  guarded(ignored, [&] {
    open_gate();
    wait();
  });
}

}  // namespace moe::vulkan
