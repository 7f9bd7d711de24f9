// One allocation: on the device, where shaders reach it by address, or pinned on the host.
#pragma once

#include "vulkan/device.h"

namespace moe::vulkan {

class Buffer {
 public:
  enum class Side { kDevice, kHost };

  Buffer(Device& device, size_t bytes, Side side);

  VkBuffer handle() const { return buffer_.get(); }
  size_t bytes() const { return bytes_; }
  // Only a device buffer has an address, and only a host buffer has data.
  Address address() const { return address_; }
  uint8_t* data() const { return data_; }

 private:
  Owned<VkDeviceMemory, &Api::FreeMemory> memory_;
  Owned<VkBuffer, &Api::DestroyBuffer> buffer_;
  size_t bytes_;
  Address address_ = 0;
  uint8_t* data_ = nullptr;
};

// A place in a buffer on the device.
struct DevicePointer {
  const Buffer* buffer = nullptr;
  size_t offset = 0;

  Address address() const { return buffer->address() + offset; }
  DevicePointer operator+(size_t bytes) const { return {buffer, offset + bytes}; }
};

}  // namespace moe::vulkan
