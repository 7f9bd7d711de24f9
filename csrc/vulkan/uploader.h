// Copies bytes to a device through one pinned buffer, which is as large as the driver allows, up to
// MOE_UPLOAD_BYTES. One thread at a time may use it.
#pragma once

#include <optional>
#include <vector>

#include "vulkan/buffer.h"
#include "vulkan/stream.h"
#include "weights/matrix.h"

namespace moe::vulkan {

class Uploader {
 public:
  Uploader(Device& device, QueueCounters& traffic);

  // The source is free again on return. The bytes have arrived after `flush`.
  void write(DevicePointer target, const void* source, size_t bytes);
  // Uploads row groups of a matrix, rearranged into the order in which the shaders read them.
  void write(DevicePointer target, const Matrix& matrix, int first_group, int groups);
  void flush();

 private:
  struct Copy {
    VkBuffer target;
    VkBufferCopy range;
  };

  std::optional<Buffer> staging_;
  Stream stream_;
  VkCommandBuffer commands_;
  std::vector<Copy> copies_;
  size_t used_bytes_ = 0;
  std::vector<uint8_t> group_;
};

}  // namespace moe::vulkan
