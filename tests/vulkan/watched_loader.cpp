// Stands between the core and the Vulkan loader. It turns the validation layers on, counts what
// passes, and makes the device look, or fail, as a test wants.
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>
#include <vector>

using Figure = std::atomic<int64_t>;

// Tests reach these by name. A value of 0 fakes nothing.
extern "C" {
Figure complaints, submissions, recordings, objects, device_bytes, pinned_bytes, largest_allocation;
Figure fake_type, fake_heap_bytes, fake_buffer_bytes, fake_no_addresses, fake_wait_milliseconds;
Figure fake_device_bytes, fake_largest_pinned, fake_loss_at_wait, fake_refusal_at_submission;
Figure fake_silent_loss_at_submission;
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
  const char* extensions[] = {"VK_EXT_debug_utils", "VK_EXT_validation_features"};
  const VkInstanceCreateInfo watched{info->sType, &features, info->flags, info->pApplicationInfo,
                                     1,           &layer,    2,           extensions};
  const VkResult result = REAL(vkCreateInstance)(&watched, allocator, instance);
  if (result != VK_SUCCESS) return result;
  ++objects;
  const std::lock_guard lock(mutex);
  return FIND(*instance, vkCreateDebugUtilsMessengerEXT)(*instance, &messenger, nullptr,
                                                         &messengers[*instance]);
}

void DestroyInstance(VkInstance instance, const VkAllocationCallbacks* allocator) {
  {
    const std::lock_guard lock(mutex);
    FIND(instance, vkDestroyDebugUtilsMessengerEXT)(instance, messengers.at(instance), nullptr);
  }
  REAL(vkDestroyInstance)(instance, allocator);
  --objects;
}

void GetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
  REAL(vkGetPhysicalDeviceProperties)(device, properties);
  if (fake_type > 0) properties->deviceType = static_cast<VkPhysicalDeviceType>(fake_type.load());
  if (fake_buffer_bytes > 0) properties->limits.maxStorageBufferRange = fake_buffer_bytes;
}

void GetPhysicalDeviceFeatures2(VkPhysicalDevice device, VkPhysicalDeviceFeatures2* features) {
  REAL(vkGetPhysicalDeviceFeatures2)(device, features);
  for (auto* each = static_cast<VkBaseOutStructure*>(features->pNext); each; each = each->pNext) {
    if (fake_no_addresses && each->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES) {
      reinterpret_cast<VkPhysicalDeviceVulkan12Features*>(each)->bufferDeviceAddress = VK_FALSE;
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

VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo* info) {
  ++recordings;
  return REAL(vkBeginCommandBuffer)(commands, info);
}

VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo* batches, VkFence fence) {
  if (is_now(fake_refusal_at_submission)) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  ++submissions;
  std::vector<VkSubmitInfo> passed(batches, batches + count);
  if (is_now(fake_silent_loss_at_submission)) passed.back().commandBufferCount = 0;
  return REAL(vkQueueSubmit)(queue, count, passed.data(), fence);
}

VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo* info, uint64_t timeout) {
  std::this_thread::sleep_for(std::chrono::milliseconds(fake_wait_milliseconds));
  const VkResult result = REAL(vkWaitSemaphores)(device, info, timeout);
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
      OWN(GetPhysicalDeviceFeatures2),
      OWN(GetPhysicalDeviceMemoryProperties2),
      OWN(AllocateMemory),
      OWN(FreeMemory),
      OWN(BeginCommandBuffer),
      OWN(QueueSubmit),
      OWN(WaitSemaphores)};
  const PFN_vkVoidFunction found = find_real()(instance, name);
  const auto own = kOwn.find(name);
  if (own == kOwn.end()) return found;
  const std::lock_guard lock(mutex);
  real_functions[own->first] = found;
  return own->second;
}
