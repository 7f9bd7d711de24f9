#include "vulkan/buffer.h"

#include <initializer_list>

namespace moe::vulkan {
namespace {

// Drivers list the plainest of the types that have some properties first.
Word memory_type(const PhysicalDevice& hardware, Word allowed, Buffer::Side side) {
  constexpr Word kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const bool on_host = side == Buffer::Side::kHost;
  const Word least = on_host ? kMapped : Word{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  // The CPU reads uncached memory very slowly.
  for (const Word wanted : {on_host ? least | VK_MEMORY_PROPERTY_HOST_CACHED_BIT : least, least}) {
    for (Word index = 0; index < hardware.memory.memoryTypeCount; ++index) {
      const Word properties = hardware.memory.memoryTypes[index].propertyFlags;
      if ((allowed >> index & 1) != 0 && (properties & wanted) == wanted) return index;
    }
  }
  throw DeviceError("the device has no memory for buffers");
}

}  // namespace

Buffer::Buffer(Device& device, size_t bytes, Side side)
    : memory_(device), buffer_(device), bytes_(bytes) {
  if (bytes > device.largest_buffer_bytes()) {
    throw DeviceError("the device has no buffer of " + std::to_string(bytes) + " bytes", true);
  }
  const Api& api = device.api();
  const bool on_host = side == Side::kHost;
  auto description = blank<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
  description.size = bytes;
  description.usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
  if (!on_host) {
    description.usage |=
        VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  }
  const Word families[] = {device.hardware().compute_family, device.hardware().transfer_family};
  if (!on_host && families[0] != families[1]) {
    description.sharingMode = VK_SHARING_MODE_CONCURRENT;
    description.queueFamilyIndexCount = 2;
    description.pQueueFamilyIndices = families;
  }
  buffer_.create(api.CreateBuffer, description, "make a buffer");

  VkMemoryRequirements needs{};
  api.GetBufferMemoryRequirements(device.handle(), handle(), &needs);
  auto flags = blank<VkMemoryAllocateFlagsInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO);
  flags.flags = on_host ? 0 : VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
  auto allocation = blank<VkMemoryAllocateInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags);
  allocation.allocationSize = needs.size;
  allocation.memoryTypeIndex = memory_type(device.hardware(), needs.memoryTypeBits, side);
  memory_.create(api.AllocateMemory, allocation, on_host ? "pin memory" : "allocate memory");
  check(api.BindBufferMemory(device.handle(), handle(), memory_.get(), 0), "bind memory");

  if (on_host) {
    void* mapped = nullptr;
    check(api.MapMemory(device.handle(), memory_.get(), 0, bytes, 0, &mapped), "map memory");
    data_ = static_cast<uint8_t*>(mapped);
    return;
  }
  auto query = blank<VkBufferDeviceAddressInfo>(VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO);
  query.buffer = handle();
  address_ = api.GetBufferDeviceAddress(device.handle(), &query);
}

}  // namespace moe::vulkan
