// Stands between the core and the Vulkan loader. It turns the validation layers on, counts what
// passes, and makes the device look, or fail, as a test wants.
//
// A software driver forgives two faults that a GPU would not, so this takes that away: new memory
// is filled with NaN, and the commands between two barriers run from last to first.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

using Figure = std::atomic<int64_t>;

// Tests reach these by name. A value of 0 fakes nothing.
extern "C" {
Figure complaints, submissions, objects, device_bytes, pinned_bytes, largest_allocation;
Figure subgroup_size, polls, transfer_submissions, batches_after_transfers, unshared_buffers;
Figure fake_type, fake_heap_bytes, fake_buffer_bytes, fake_no_addresses, fake_wait_milliseconds;
Figure fake_device_bytes, fake_largest_pinned, fake_loss_at_wait, fake_refusal_at_submission;
Figure fake_silent_loss_at_submission, fake_no_integer_dots, fake_transfer_queue, fake_portability;
Figure fake_dropped_signals;
}

namespace {

PFN_vkGetInstanceProcAddr find_real() {
  static void* const library = dlopen("libvulkan.so.1", RTLD_NOW);
  return reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library, "vkGetInstanceProcAddr"));
}

std::mutex mutex;
std::map<std::string_view, PFN_vkVoidFunction> real_functions;
std::map<VkInstance, VkDebugUtilsMessengerEXT> messengers;
std::map<VkDeviceMemory, std::pair<Figure*, int64_t>> allocations;
std::set<VkInstance> portable_instances;

// The software drivers have one family, with one queue. A faked second one leads to the same.
constexpr uint32_t kTransferFamily = 1;
constexpr std::string_view kPortabilitySubset = "VK_KHR_portability_subset";
std::mutex queue_mutex;
std::map<VkDevice, VkQueue> real_queues;  // a faked queue is the address of its entry
std::set<VkSemaphore> transfer_semaphores;

template <class Function>
Function real(std::string_view name) {
  const std::lock_guard lock(mutex);
  return reinterpret_cast<Function>(real_functions.at(name));
}
#define REAL(name) real<PFN_##name>(#name)
#define FIND(instance, name) reinterpret_cast<PFN_##name>(find_real()(instance, #name))

bool is_now(Figure& countdown) { return countdown > 0 && --countdown == 0; }

VkBool32 complain(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                  VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                  const VkDebugUtilsMessengerCallbackDataEXT* data, void* /*user*/) {
  // Debian 12's layer can wait for its own bookkeeping of a timeline semaphore in vain, and
  // then reports a bug in itself: KhronosGroup/Vulkan-ValidationLayers, pull request 8519.
  const std::string_view name = data->pMessageIdName != nullptr ? data->pMessageIdName : "";
  if (name != "UNASSIGNED-VkSemaphore-state-timeout") ++complaints;
  std::fprintf(stderr, "%s\n", data->pMessage);
  return VK_FALSE;
}

VkResult CreateInstance(const VkInstanceCreateInfo* info, const VkAllocationCallbacks* allocator,
                        VkInstance* instance) {
  VkDebugUtilsMessengerCreateInfoEXT messenger{};
  messenger.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT;
  messenger.messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                              VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT;
  messenger.messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT;
  messenger.pfnUserCallback = complain;
  const auto hazards = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const VkValidationFeaturesEXT features{
      VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr, 1, &hazards, 0, nullptr};
  const char* layer = "VK_LAYER_KHRONOS_validation";
  std::vector extensions{"VK_EXT_debug_utils", "VK_EXT_validation_features"};
  extensions.insert(extensions.end(), info->ppEnabledExtensionNames,
                    info->ppEnabledExtensionNames + info->enabledExtensionCount);
  VkInstanceCreateInfo watched = *info;
  watched.pNext = &features;
  watched.enabledLayerCount = 1;
  watched.ppEnabledLayerNames = &layer;
  watched.enabledExtensionCount = extensions.size();
  watched.ppEnabledExtensionNames = extensions.data();
  const VkResult result = REAL(vkCreateInstance)(&watched, allocator, instance);
  if (result != VK_SUCCESS) return result;
  ++objects;
  const std::lock_guard lock(mutex);
  if (info->flags & VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR) {
    portable_instances.insert(*instance);
  }
  return FIND(*instance, vkCreateDebugUtilsMessengerEXT)(*instance, &messenger, nullptr,
                                                         &messengers[*instance]);
}

void DestroyInstance(VkInstance instance, const VkAllocationCallbacks* allocator) {
  {
    const std::lock_guard lock(mutex);
    FIND(instance, vkDestroyDebugUtilsMessengerEXT)(instance, messengers.at(instance), nullptr);
    portable_instances.erase(instance);
  }
  REAL(vkDestroyInstance)(instance, allocator);
  --objects;
}

VkResult EnumeratePhysicalDevices(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  const VkResult result = REAL(vkEnumeratePhysicalDevices)(instance, count, devices);
  if (devices != nullptr && *count > 0) {
    VkPhysicalDeviceSubgroupProperties subgroup{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES};
    VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &subgroup};
    FIND(instance, vkGetPhysicalDeviceProperties2)(devices[0], &all);
    subgroup_size = subgroup.subgroupSize;
  }
  const std::lock_guard lock(mutex);
  if (fake_portability && !portable_instances.contains(instance)) *count = 0;
  return result;
}

VkResult EnumerateDeviceExtensionProperties(VkPhysicalDevice device, const char* layer,
                                            uint32_t* count, VkExtensionProperties* all) {
  const VkResult result = REAL(vkEnumerateDeviceExtensionProperties)(device, layer, count, all);
  if (fake_portability && all != nullptr)
    std::strcpy(all[*count].extensionName, kPortabilitySubset.data());
  *count += fake_portability;
  return result;
}

void GetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t* count,
                                            VkQueueFamilyProperties* families) {
  REAL(vkGetPhysicalDeviceQueueFamilyProperties)(device, count, families);
  if (fake_transfer_queue && families != nullptr)
    families[kTransferFamily] = {VK_QUEUE_TRANSFER_BIT, 1};
  *count += fake_transfer_queue;
}

VkResult CreateDevice(VkPhysicalDevice hardware, const VkDeviceCreateInfo* info,
                      const VkAllocationCallbacks* allocator, VkDevice* device) {
  std::vector extensions(info->ppEnabledExtensionNames,
                         info->ppEnabledExtensionNames + info->enabledExtensionCount);
  if (std::erase(extensions, kPortabilitySubset) != static_cast<size_t>(fake_portability)) {
    return VK_ERROR_INITIALIZATION_FAILED;
  }
  VkDeviceCreateInfo plain = *info;
  plain.queueCreateInfoCount -= fake_transfer_queue;
  plain.enabledExtensionCount = extensions.size();
  plain.ppEnabledExtensionNames = extensions.data();
  return REAL(vkCreateDevice)(hardware, &plain, allocator, device);
}

void GetDeviceQueue(VkDevice device, uint32_t family, uint32_t index, VkQueue* queue) {
  REAL(vkGetDeviceQueue)(device, 0, index, queue);
  const std::lock_guard lock(queue_mutex);
  if (family == kTransferFamily)
    *queue = reinterpret_cast<VkQueue>(&(real_queues[device] = *queue));
}

VkResult CreateCommandPool(VkDevice device, const VkCommandPoolCreateInfo* info,
                           const VkAllocationCallbacks* allocator, VkCommandPool* pool) {
  VkCommandPoolCreateInfo plain = *info;
  plain.queueFamilyIndex = 0;
  return REAL(vkCreateCommandPool)(device, &plain, allocator, pool);
}

VkResult CreateBuffer(VkDevice device, const VkBufferCreateInfo* info,
                      const VkAllocationCallbacks* allocator, VkBuffer* buffer) {
  VkBufferCreateInfo plain = *info;
  const bool is_shared = std::exchange(plain.sharingMode, {}) == VK_SHARING_MODE_CONCURRENT;
  unshared_buffers += !is_shared && (info->usage & VK_BUFFER_USAGE_STORAGE_BUFFER_BIT);
  return REAL(vkCreateBuffer)(device, &plain, allocator, buffer);
}

void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  REAL(vkGetPhysicalDeviceProperties)(device, properties);
  if (fake_type > 0) properties->deviceType = static_cast<VkPhysicalDeviceType>(fake_type.load());
}

void GetPhysicalDeviceProperties2(VkPhysicalDevice device,
                                  VkPhysicalDeviceProperties2* properties) {
  REAL(vkGetPhysicalDeviceProperties2)(device, properties);
  auto* sizes = static_cast<VkPhysicalDeviceMaintenance3Properties*>(properties->pNext);
  if (fake_buffer_bytes > 0 &&
      sizes->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES) {
    sizes->maxMemoryAllocationSize = fake_buffer_bytes;
  }
}

void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
  for (auto* each = static_cast<VkBaseOutStructure*>(features->pNext); each; each = each->pNext) {
    if (fake_no_addresses && each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES) {
      reinterpret_cast<VkPhysicalDeviceVulkan12Features*>(each)->bufferDeviceAddress = VK_FALSE;
    }
    if (fake_no_integer_dots &&
        each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES) {
      reinterpret_cast<VkPhysicalDeviceShaderIntegerDotProductFeatures*>(each)
          ->shaderIntegerDotProduct = VK_FALSE;
    }
  }
}

void GetPhysicalDeviceMemoryProperties2(VkPhysicalDevice device,
                                        VkPhysicalDeviceMemoryProperties2* memory) {
  REAL(vkGetPhysicalDeviceMemoryProperties2)(device, memory);
  if (fake_heap_bytes == 0) return;
  for (VkMemoryHeap& heap : memory->memoryProperties.memoryHeaps) heap.size = fake_heap_bytes;
  if (auto* budget = static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT*>(memory->pNext)) {
    std::fill_n(budget->heapBudget, VK_MAX_MEMORY_HEAPS, fake_heap_bytes.load());
    std::fill_n(budget->heapUsage, VK_MAX_MEMORY_HEAPS, 0);
  }
}

VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo* info,
                        const VkAllocationCallbacks* allocator, VkDeviceMemory* memory) {
  const auto bytes = static_cast<int64_t>(info->allocationSize);
  const bool pinned = static_cast<const VkMemoryAllocateFlagsInfo*>(info->pNext)->flags == 0;
  if (pinned ? fake_largest_pinned > 0 && bytes > fake_largest_pinned
             : fake_device_bytes > 0 && device_bytes + bytes > fake_device_bytes) {
    return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  }
  const VkResult result = REAL(vkAllocateMemory)(device, info, allocator, memory);
  if (result != VK_SUCCESS) return result;
  void* mapped = nullptr;
  REAL(vkMapMemory)(device, *memory, 0, bytes, 0, &mapped);
  std::memset(mapped, 0xFF, bytes);
  REAL(vkUnmapMemory)(device, *memory);
  const std::lock_guard lock(mutex);
  Figure& total = pinned ? pinned_bytes : device_bytes;
  allocations[*memory] = {&total, bytes};
  total += bytes;
  largest_allocation = std::max(largest_allocation.load(), bytes);
  return result;
}

void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks* allocator) {
  {
    const std::lock_guard lock(mutex);
    *allocations.at(memory).first -= allocations.at(memory).second;
  }
  REAL(vkFreeMemory)(device, memory, allocator);
}

thread_local std::map<VkCommandBuffer, std::vector<std::function<void()>>> unordered;
thread_local std::function<void()> bind, push;

void record_backwards(VkCommandBuffer commands) {
  for (auto& list = unordered[commands]; !list.empty(); list.pop_back()) list.back()();
  unordered.erase(commands);
}

VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  unordered.erase(commands);
  return REAL(vkBeginCommandBuffer)(commands, info);
}

void CmdBindPipeline(VkCommandBuffer commands, VkPipelineBindPoint point, VkPipeline pipeline) {
  bind = std::bind_front(REAL(vkCmdBindPipeline), commands, point, pipeline);
}

void CmdPushConstants(VkCommandBuffer commands, VkPipelineLayout layout, VkShaderStageFlags stages,
                      uint32_t offset, uint32_t size, const void* values) {
  push = [=, bytes = std::string(static_cast<const char*>(values), size)] {
    REAL(vkCmdPushConstants)(commands, layout, stages, offset, size, bytes.data());
  };
}

void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
  unordered[commands].push_back([=, own_bind = bind, own_push = push] {
    own_bind();
    own_push();
    REAL(vkCmdDispatch)(commands, x, y, z);
  });
}

void CmdCopyBuffer(VkCommandBuffer commands, VkBuffer source, VkBuffer target, uint32_t count,
                   const VkBufferCopy* ranges) {
  unordered[commands].push_back([=, own = std::vector(ranges, ranges + count)] {
    REAL(vkCmdCopyBuffer)(commands, source, target, count, own.data());
  });
}

void CmdPipelineBarrier(VkCommandBuffer commands, VkPipelineStageFlags before,
                        VkPipelineStageFlags after, VkDependencyFlags flags, uint32_t count,
                        const VkMemoryBarrier* barriers, uint32_t, const VkBufferMemoryBarrier*,
                        uint32_t, const VkImageMemoryBarrier*) {
  record_backwards(commands);
  REAL(vkCmdPipelineBarrier)(commands, before, after, flags, count, barriers, 0, {}, 0, {});
}

void CmdWriteTimestamp(VkCommandBuffer commands, VkPipelineStageFlagBits stage, VkQueryPool pool,
                       uint32_t query) {
  record_backwards(commands);
  REAL(vkCmdWriteTimestamp)(commands, stage, pool, query);
}

VkResult EndCommandBuffer(VkCommandBuffer commands) {
  record_backwards(commands);
  return REAL(vkEndCommandBuffer)(commands);
}

VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* batches, VkFence fence) {
  if (count > 0 && is_now(fake_refusal_at_submission)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  submissions += count > 0;
  std::vector<VkSubmitInfo> passed(batches, batches + count);
  if (count > 0 && is_now(fake_silent_loss_at_submission)) passed.back().commandBufferCount = 0;
  const auto submit = REAL(vkQueueSubmit);
  const std::lock_guard lock(queue_mutex);
  for (auto& [device, real] : real_queues) {
    if (queue != reinterpret_cast<VkQueue>(&real)) continue;
    queue = real;
    transfer_submissions += count > 0;
    if (count > 0) transfer_semaphores.insert(*batches->pSignalSemaphores);
  }
  for (const VkSubmitInfo& batch : passed) {
    batches_after_transfers +=
        batch.waitSemaphoreCount > 0 && transfer_semaphores.contains(*batch.pWaitSemaphores);
  }
  return submit(queue, count, passed.data(), fence);
}

VkResult SignalSemaphore(VkDevice device, const VkSemaphoreSignalInfo* info) {
  return fake_dropped_signals ? VK_SUCCESS : REAL(vkSignalSemaphore)(device, info);
}

// One wait may take several calls, and lasts for the faked time from the first.
VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point start;
  if (start == Clock::time_point{}) start = Clock::now();
  polls += timeout == 0;
  const auto end = start + std::chrono::milliseconds(fake_wait_milliseconds);
  const auto limit = Clock::now() + std::chrono::nanoseconds(timeout);
  std::this_thread::sleep_until(std::min(end, limit));
  const VkResult result = limit < end ? VK_TIMEOUT : REAL(vkWaitSemaphores)(device, info, timeout);
  if (result == VK_TIMEOUT) return result;
  start = {};
  return is_now(fake_loss_at_wait) ? VK_ERROR_DEVICE_LOST : result;
}

}  // namespace

extern "C" PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* name) {
#define OWN(name) \
  { "vk" #name, reinterpret_cast<PFN_vkVoidFunction>(name) }
  static const std::map<std::string_view, PFN_vkVoidFunction> kOwn{
      OWN(CreateInstance),
      OWN(DestroyInstance),
      OWN(GetPhysicalDeviceProperties),
      OWN(GetPhysicalDeviceProperties2),
      OWN(GetPhysicalDeviceFeatures2),
      OWN(GetPhysicalDeviceMemoryProperties2),
      OWN(AllocateMemory),
      OWN(FreeMemory),
      OWN(EnumeratePhysicalDevices),
      OWN(EnumerateDeviceExtensionProperties),
      OWN(GetPhysicalDeviceQueueFamilyProperties),
      OWN(CreateDevice),
      OWN(GetDeviceQueue),
      OWN(CreateCommandPool),
      OWN(CreateBuffer),
      OWN(SignalSemaphore),
      OWN(BeginCommandBuffer),
      OWN(CmdBindPipeline),
      OWN(CmdPushConstants),
      OWN(CmdDispatch),
      OWN(CmdCopyBuffer),
      OWN(CmdPipelineBarrier),
      OWN(CmdWriteTimestamp),
      OWN(EndCommandBuffer),
      OWN(QueueSubmit),
      OWN(WaitSemaphores)};
  const PFN_vkVoidFunction found = find_real()(instance, name);
  const auto own = kOwn.find(name);
  if (own == kOwn.end()) return found;
  const std::lock_guard lock(mutex);
  real_functions[own->first] = found;
  for (const char* used : {"vkMapMemory", "vkUnmapMemory"}) {
    if (instance != nullptr) real_functions[used] = find_real()(instance, used);
  }
  return own->second;
}
