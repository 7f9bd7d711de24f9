#include "vulkan/device.h"

namespace moe::vulkan {

Device::Device(std::shared_ptr<const Instance> instance, const PhysicalDevice& hardware)
    : instance_(std::move(instance)), hardware_(hardware) {
  const float priority = 1;
  auto queue = blank<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
  queue.queueFamilyIndex = hardware.queue_family;
  queue.queueCount = 1;
  queue.pQueuePriorities = &priority;
  Features features;
  auto description = blank<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &features.all);
  description.queueCreateInfoCount = 1;
  description.pQueueCreateInfos = &queue;
  check(api().CreateDevice(hardware.handle, &description, nullptr, &handle_), "open the device");
  api().GetDeviceQueue(handle_, hardware.queue_family, 0, &queue_);

  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, kArgumentBytes};
  auto layout = blank<VkPipelineLayoutCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO);
  layout.pushConstantRangeCount = 1;
  layout.pPushConstantRanges = &arguments;
  const VkResult result = api().CreatePipelineLayout(handle_, &layout, nullptr, &layout_);
  if (result != VK_SUCCESS) api().DestroyDevice(handle_, nullptr);
  check(result, "open the device");
}

Device::~Device() {
  drain();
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

  const VkSpecializationMapEntry entries[] = {{0, 0, 4}, {1, 4, 4}, {2, 8, 4}};
  const VkSpecializationInfo constants{3, entries, sizeof kernel.constants,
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

void Device::submit(std::span<const VkSubmitInfo> batches) {
  const std::lock_guard lock(queue_mutex_);
  check(api().QueueSubmit(queue_, batches.size(), batches.data(), {}), "submit work");
}

void Device::drain() noexcept {
  const std::lock_guard lock(queue_mutex_);
  api().QueueWaitIdle(queue_);  // on a lost device, everything counts as done
}

}  // namespace moe::vulkan
