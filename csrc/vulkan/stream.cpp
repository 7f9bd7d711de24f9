#include "vulkan/stream.h"

namespace moe::vulkan {

Stream::Stream(Device& device, Queue queue, QueueCounters& traffic)
    : device_(device),
      queue_(queue),
      traffic_(traffic),
      pool_(device),
      progress_(device),
      gate_(device) {
  auto pool = blank<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
  pool.flags =
      VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT | VK_COMMAND_POOL_CREATE_TRANSIENT_BIT;
  pool.queueFamilyIndex = queue == Queue::kCompute ? device.hardware().compute_family
                                                   : device.hardware().transfer_family;
  pool_.create(device.api().CreateCommandPool, pool, "make a command pool");
  auto type = blank<VkSemaphoreTypeCreateInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO);
  type.semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE;
  const auto timeline =
      blank<VkSemaphoreCreateInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type);
  progress_.create(device.api().CreateSemaphore, timeline, "make a semaphore");
  gate_.create(device.api().CreateSemaphore, timeline, "make a semaphore");
}

void Stream::begin(Signal after) {
  const Api& api = device_.api();
  VkCommandBuffer commands = nullptr;
  if (!batches_.empty() && batches_.front().number <= finished_) {
    commands = batches_.front().commands;
    batches_.pop_front();
  } else {
    auto one = blank<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
    one.commandPool = pool_.get();
    one.commandBufferCount = 1;
    check(api.AllocateCommandBuffers(device_.handle(), &one, &commands), "make a command buffer");
  }
  auto start = blank<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
  start.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
  check(api.BeginCommandBuffer(commands, &start), "record commands");
  batches_.push_back({commands, ++begun_, after});
  commands_ = commands;
}

void Stream::end() {
  check(device_.api().EndCommandBuffer(std::exchange(commands_, nullptr)), "record commands");
}

void Stream::submit() {
  static constexpr VkPipelineStageFlags kStages = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
  const size_t count = begun_ - submitted_;
  if (count == 0) return;
  values_.resize(count);
  submission_.resize(count);
  uint64_t last_gated = last_gated_;
  for (size_t index = 0; index < count; ++index) {
    const Batch& batch = batches_[batches_.size() - count + index];
    auto& values = values_[index] =
        blank<VkTimelineSemaphoreSubmitInfo>(VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO);
    auto& info = submission_[index] = blank<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO, &values);
    info.waitSemaphoreCount = values.waitSemaphoreValueCount = batch.after.value != 0 ? 1 : 0;
    info.pWaitSemaphores = &batch.after.semaphore;
    values.pWaitSemaphoreValues = &batch.after.value;
    info.pWaitDstStageMask = &kStages;
    info.commandBufferCount = info.signalSemaphoreCount = values.signalSemaphoreValueCount = 1;
    info.pCommandBuffers = &batch.commands;
    info.pSignalSemaphores = &progress_.get();
    values.pSignalSemaphoreValues = &batch.number;
    if (batch.after.semaphore == gate_.get()) last_gated = batch.number;
  }
  device_.submit(queue_, submission_);
  submitted_ = begun_;
  last_gated_ = last_gated;
  ++traffic_.submissions;
}

void Stream::open_gate(uint64_t number) {
  if (number <= opened_) return;
  auto signal = blank<VkSemaphoreSignalInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_SIGNAL_INFO);
  signal.semaphore = gate_.get();
  signal.value = number;
  check(device_.api().SignalSemaphore(device_.handle(), &signal), "start waiting work");
  opened_ = number;
}

bool Stream::reaches(uint64_t number, Seconds timeout) const {
  auto wanted = blank<VkSemaphoreWaitInfo>(VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO);
  wanted.semaphoreCount = 1;
  wanted.pSemaphores = &progress_.get();
  wanted.pValues = &number;
  const VkResult result =
      device_.api().WaitSemaphores(device_.handle(), &wanted, nanoseconds(timeout));
  check(result, "finish its work");
  return result == VK_SUCCESS;
}

Seconds Stream::wait(uint64_t number, Seconds expected) {
  // Another thread may give up on the device first.
  constexpr Seconds kLongestSleep{1};
  if (number <= finished_) return {};
  const auto start = std::chrono::steady_clock::now();
  const auto spent = [&] { return Seconds(std::chrono::steady_clock::now() - start); };
  bool is_done = expected > kSpin && reaches(number, expected - kSpin);
  while (!is_done && expected > Seconds{} && spent() < expected + kSpin) {
    is_done = reaches(number, {});
  }
  while (!is_done) {
    if (device_.is_stuck() || spent() > device_.patience()) {
      device_.give_up();
      throw DeviceError("the device has stopped answering");
    }
    is_done = reaches(number, kLongestSleep);
  }
  finished_ = number;
  ++traffic_.waits;
  traffic_.wait_nanoseconds += nanoseconds(spent());
  return spent();
}

void Stream::settle() noexcept {
  moe_message ignored;
  guarded(ignored, [&] {
    open_gate(last_gated_);
    wait(submitted_);
  });
}

}  // namespace moe::vulkan
