#include "vulkan/instance.h"

#include <algorithm>
#include <functional>
#include <string_view>

#include "platform/library.h"
#include "vulkan/shaders.h"

namespace moe::vulkan {
namespace {

// The shaders count bytes within a buffer in 32 bits.
constexpr uint64_t kLargestBuffer = uint64_t{1} << 30;
constexpr Word kSharedBytes = 32 << 10;
// Drivers over another API, such as MoltenVK, are listed only to those who ask, and their devices
// must be opened with the second of these. Some headers lack the names.
constexpr const char* kPortabilityEnumeration = "VK_KHR_portability_enumeration";
constexpr const char* kPortabilitySubset = "VK_KHR_portability_subset";
constexpr VkInstanceCreateFlags kEnumeratePortability = 1;

// `enumerate` takes a count and an array, as Vulkan's functions do.
template <class Enumerate>
bool lists(const char* extension, const Enumerate& enumerate) {
  Word count = 0;
  enumerate(&count, nullptr);
  std::vector<VkExtensionProperties> all(count);
  enumerate(&count, all.data());
  return std::any_of(all.begin(), all.end(),
                     [&](const auto& each) { return text_of(each.extensionName) == extension; });
}

moe_device_kind kind_of(VkPhysicalDeviceType type) {
  if (type == VK_PHYSICAL_DEVICE_TYPE_CPU) return MOE_DEVICE_SOFTWARE;
  return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? MOE_DEVICE_DISCRETE : MOE_DEVICE_INTEGRATED;
}

template <size_t Size>
void set_text(char (&field)[Size], std::string_view text) {
  field[text.copy(field, Size - 1)] = 0;
}

}  // namespace

Features::Features(bool with_integer_dots)
    : integer_dots(blank<decltype(integer_dots)>(
          VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR)),
      vulkan12(blank<decltype(vulkan12)>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                         with_integer_dots ? &integer_dots : nullptr)),
      vulkan11(blank<decltype(vulkan11)>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                         &vulkan12)),
      all(blank<decltype(all)>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, &vulkan11)) {
  integer_dots.shaderIntegerDotProduct = VK_TRUE;
  vulkan11.storageBuffer16BitAccess = VK_TRUE;
  vulkan12.bufferDeviceAddress = VK_TRUE;
  vulkan12.timelineSemaphore = VK_TRUE;
}

Instance::Instance(const char* loader) {
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      platform::find_symbol(loader, "vkGetInstanceProcAddr"));
  const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
  const auto enumerate = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
      find(nullptr, "vkEnumerateInstanceExtensionProperties"));
  if (create == nullptr || enumerate == nullptr) {
    throw DeviceError("the Vulkan loader cannot make an instance");
  }
  auto application = blank<VkApplicationInfo>(VK_STRUCTURE_TYPE_APPLICATION_INFO);
  application.pEngineName = "moe-sdk";
  application.apiVersion = VK_API_VERSION_1_2;
  auto description = blank<VkInstanceCreateInfo>(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO);
  description.pApplicationInfo = &application;
  if (lists(kPortabilityEnumeration, std::bind_front(enumerate, nullptr))) {
    description.flags = kEnumeratePortability;
    description.enabledExtensionCount = 1;
    description.ppEnabledExtensionNames = &kPortabilityEnumeration;
  }
  check(create(&description, nullptr, &handle_), "start");

  bool complete = true;
#define MOE_FIND(name)                                                   \
  api_.name = reinterpret_cast<PFN_vk##name>(find(handle_, "vk" #name)); \
  complete = complete && api_.name != nullptr;
  MOE_VULKAN_FUNCTIONS(MOE_FIND)
#undef MOE_FIND
  try {
    if (!complete) throw DeviceError("the Vulkan loader is older than version 1.2");
    find_hardware();
  } catch (...) {
    if (api_.DestroyInstance != nullptr) api_.DestroyInstance(handle_, nullptr);
    throw;
  }
}

void Instance::find_hardware() {
  Word count = 0;
  check(api_.EnumeratePhysicalDevices(handle_, &count, nullptr), "list its devices");
  std::vector<VkPhysicalDevice> handles(count);
  check(api_.EnumeratePhysicalDevices(handle_, &count, handles.data()), "list its devices");
  for (Word index = 0; index < count; ++index) hardware_.push_back(describe(handles[index]));
}

PhysicalDevice Instance::describe(VkPhysicalDevice handle) const {
  VkPhysicalDeviceProperties properties{};
  api_.GetPhysicalDeviceProperties(handle, &properties);
  PhysicalDevice hardware{.handle = handle, .limits = properties.limits};
  moe_device_info& info = hardware.info;
  set_text(info.name, text_of(properties.deviceName));
  info.kind = kind_of(properties.deviceType);
  if (properties.apiVersion < VK_API_VERSION_1_2) {
    set_text(info.lacks, "Vulkan 1.2");
    return hardware;
  }
  set_text(info.lacks,
           find_queue_families(hardware) ? missing_feature(hardware) : "a compute queue");
  measure_memory(hardware);
  info.has_transfer_queue = hardware.transfer_family != hardware.compute_family ? 1 : 0;
  info.has_integer_dots = has_integer_dots(hardware) ? 1 : 0;
  if (info.has_integer_dots != 0) {
    hardware.extensions.push_back(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
  }
  if (has_extension(hardware, kPortabilitySubset))
    hardware.extensions.push_back(kPortabilitySubset);
  return hardware;
}

// A family without graphics does not queue behind the desktop.
bool Instance::find_queue_families(PhysicalDevice& hardware) const {
  Word count = 0;
  api_.GetPhysicalDeviceQueueFamilyProperties(hardware.handle, &count, nullptr);
  std::vector<VkQueueFamilyProperties> families(count);
  api_.GetPhysicalDeviceQueueFamilyProperties(hardware.handle, &count, families.data());
  bool found = false;
  for (Word index = 0; index < count; ++index) {
    const VkQueueFlags flags = families[index].queueFlags;
    if ((flags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    if (!found || (flags & VK_QUEUE_GRAPHICS_BIT) == 0) hardware.compute_family = index;
    found = true;
  }
  if (!found) return false;
  hardware.timestamp_bits = families[hardware.compute_family].timestampValidBits;
  const auto copier = std::find_if(families.begin(), families.end(), [](const auto& family) {
    constexpr VkQueueFlags kHarmless = VK_QUEUE_SPARSE_BINDING_BIT | VK_QUEUE_PROTECTED_BIT;
    return (family.queueFlags & ~kHarmless) == VK_QUEUE_TRANSFER_BIT;
  });
  hardware.transfer_family = copier != families.end() ? static_cast<Word>(copier - families.begin())
                                                      : hardware.compute_family;
  return true;
}

bool Instance::has_extension(const PhysicalDevice& hardware, const char* name) const {
  return lists(name,
               std::bind_front(api_.EnumerateDeviceExtensionProperties, hardware.handle, nullptr));
}

// A GPU that only emulates them has nothing to gain. A software device emulates everything.
bool Instance::has_integer_dots(const PhysicalDevice& hardware) const {
  if (code_of(Shader::integer_few).empty() ||
      !has_extension(hardware, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME)) {
    return false;
  }
  Features features(true);
  api_.GetPhysicalDeviceFeatures2(hardware.handle, &features.all);
  auto dots = blank<VkPhysicalDeviceShaderIntegerDotProductPropertiesKHR>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES_KHR);
  auto properties =
      blank<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &dots);
  api_.GetPhysicalDeviceProperties2(hardware.handle, &properties);
  return features.integer_dots.shaderIntegerDotProduct != VK_FALSE &&
         (dots.integerDotProduct4x8BitPackedSignedAccelerated != VK_FALSE ||
          hardware.info.kind == MOE_DEVICE_SOFTWARE);
}

const char* Instance::missing_feature(const PhysicalDevice& hardware) const {
  Features features(false);
  api_.GetPhysicalDeviceFeatures2(hardware.handle, &features.all);
  const VkPhysicalDeviceLimits& limits = hardware.limits;
  if (features.vulkan12.bufferDeviceAddress == VK_FALSE) return "buffer device addresses";
  if (features.vulkan12.timelineSemaphore == VK_FALSE) return "timeline semaphores";
  if (features.vulkan11.storageBuffer16BitAccess == VK_FALSE) return "16-bit storage";
  if (std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) <
      kWideGroup) {
    return "workgroups of 256 threads";
  }
  return limits.maxComputeSharedMemorySize < kSharedBytes ? "32 KiB of shared memory" : "";
}

void Instance::measure_memory(PhysicalDevice& hardware) const {
  const bool has_budget = has_extension(hardware, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  auto budget = blank<VkPhysicalDeviceMemoryBudgetPropertiesEXT>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT);
  auto memory = blank<VkPhysicalDeviceMemoryProperties2>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2, has_budget ? &budget : nullptr);
  api_.GetPhysicalDeviceMemoryProperties2(hardware.handle, &memory);
  hardware.memory = memory.memoryProperties;
  for (Word index = 0; index < hardware.memory.memoryHeapCount; ++index) {
    const VkMemoryHeap& heap = hardware.memory.memoryHeaps[index];
    if ((heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) == 0) continue;
    const uint64_t most = has_budget ? budget.heapBudget[index] : heap.size;
    const uint64_t unused = most - std::min<uint64_t>(most, budget.heapUsage[index]);
    hardware.info.free_bytes = std::max(hardware.info.free_bytes, unused);
  }

  auto ids = blank<VkPhysicalDeviceIDProperties>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES);
  auto sizes = blank<VkPhysicalDeviceMaintenance3Properties>(
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES, &ids);
  auto properties =
      blank<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &sizes);
  api_.GetPhysicalDeviceProperties2(hardware.handle, &properties);
  for (const uint8_t byte : ids.deviceUUID) {
    hardware.info.card = (hardware.info.card ^ byte) * 0x100000001B3;  // FNV's prime
  }
  // The limit on a storage buffer's range is only for descriptors.
  const auto largest = std::min<uint64_t>(sizes.maxMemoryAllocationSize, kLargestBuffer);
  hardware.info.largest_buffer_bytes = largest / aligned(1) * aligned(1);
}

}  // namespace moe::vulkan
