#include "vulkan/device.h"

namespace moe::vulkan {

Device::Device(std::shared_ptr<const Instance> instance, const PhysicalDevice& hardware,
               Seconds patience)
    : instance_(std::move(instance)), hardware_(hardware), patience_(patience) {
  const float priority = 1;
  const Word count = hardware.info.has_transfer_queue != 0 ? 2 : 1;
  VkDeviceQueueCreateInfo queues[2];
  for (Word index = 0; index < count; ++index) {
    queues[index] = blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
    queues[index].queueFamilyIndex =
        index == 0 ? hardware.compute_family : hardware.transfer_family;
    queues[index].queueCount = 1;
    queues[index].pQueuePriorities = &priority;
  }
  Features features(hardware.info.has_integer_dots != 0);
  auto description = blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features.all);
  description.queueCreateInfoCount = count;
  description.pQueueCreateInfos = queues;
  description.enabledExtensionCount = hardware.extensions.size();
  description.ppEnabledExtensionNames = hardware.extensions.data();
  check(api().CreateDevice(hardware.handle, &description, nullptr, &handle_), "open the device");
  for (Word index = 0; index < count; ++index) {
    api().GetDeviceQueue(handle_, queues[index].queueFamilyIndex, 0, &queues_[index]);
  }

  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, kArgumentBytes};
  auto layout = blank<VkPipelineLayoutCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO);
  layout.pushConstantRangeCount = 1;
  layout.pPushConstantRanges = &arguments;
  const VkResult result = api().CreatePipelineLayout(handle_, &layout, nullptr, &layout_);
  if (result != VK_SUCCESS) api().DestroyDevice(handle_, nullptr);
  check(result, "open the device");
}

Device::~Device() {
  if (!drain()) {
    instance_->leak();
    return;
  }
  for (const auto& [kernel, made] : pipelines_) api().DestroyPipeline(handle_, made, nullptr);
  api().DestroyPipelineLayout(handle_, layout_, nullptr);
  api().DestroyDevice(handle_, nullptr);
}

VkPipeline Device::compile(const Kernel& kernel) const {
  const std::span<const Word> code = code_of(kernel.shader);
  auto source = blank<VkShaderModuleCreateInfo>(VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO);
  source.codeSize = code.size_bytes();
  source.pCode = code.data();
  auto stage =
      blank<VkPipelineShaderStageCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO);
  check(api().CreateShaderModule(handle_, &source, nullptr, &stage.module), "read a shader");

  const VkSpecializationMapEntry entries[] = {{0, 0, 4}, {1, 4, 4}, {2, 8, 4}, {3, 12, 4}};
  const VkSpecializationInfo constants{4, entries, sizeof kernel.constants,
                                       kernel.constants.data()};
  stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
  stage.pName = "main";
  stage.pSpecializationInfo = &constants;
  auto description =
      blank<VkComputePipelineCreateInfo>(VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO);
  description.stage = stage;
  description.layout = layout_;
  VkPipeline made{};
  const VkResult result =
      api().CreateComputePipelines(handle_, {}, 1, &description, nullptr, &made);
  api().DestroyShaderModule(handle_, stage.module, nullptr);
  check(result, "compile a shader");
  return made;
}

VkPipeline Device::pipeline(const Kernel& kernel) {
  const std::lock_guard lock(pipeline_mutex_);
  VkPipeline& known = pipelines_[kernel];
  if (known == VkPipeline{}) known = compile(kernel);
  return known;
}

void Device::submit(Queue queue, std::span<const VkSubmitInfo> batches) {
  if (is_stuck_) throw DeviceError("the device has stopped answering");
  const size_t index = queue == Queue::kTransfer && queues_[1] != nullptr ? 1 : 0;
  const std::lock_guard lock(queue_mutexes_[index]);
  check(api().QueueSubmit(queues_[index], batches.size(), batches.data(), {}), "submit work");
}

// vkQueueWaitIdle has no timeout, so this waits for a fence behind all other work.
bool Device::drain() noexcept {
  for (size_t index = 0; index < queues_.size() && queues_[index] != nullptr && !is_stuck_;
       ++index) {
    const auto description = blank<VkFenceCreateInfo>(VK_STRUCTURE_TYPE_FENCE_CREATE_INFO);
    VkFence fence{};
    VkResult result = api().CreateFence(handle_, &description, nullptr, &fence);
    if (result == VK_SUCCESS) {
      const std::lock_guard lock(queue_mutexes_[index]);
      result = api().QueueSubmit(queues_[index], 0, nullptr, fence);
    }
    if (result == VK_SUCCESS) {
      result = api().WaitForFences(handle_, 1, &fence, VK_TRUE, nanoseconds(patience_));
    }
    // On a lost device, everything counts as done.
    if (result == VK_SUCCESS || result == VK_ERROR_DEVICE_LOST) {
      api().DestroyFence(handle_, fence, nullptr);
    } else {
      give_up();
    }
  }
  return !is_stuck_;
}

}  // namespace moe::vulkan
