// Copies bytes to a device, on its transfer queue if it has one. They pass through the two halves
// of a pinned buffer, so that one is filled while the other is on its way. That buffer is as large
// as the driver allows, up to MOE_UPLOAD_BYTES. One thread at a time may use it.
//
// The caller must know that nothing else uses the bytes that it overwrites.
#pragma once

#include <optional>
#include <vector>

#include "support/thread_pool.h"
#include "vulkan/buffer.h"
#include "vulkan/stream.h"
#include "weights/matrix.h"

namespace moe::vulkan {

class Uploader {
 public:
  Uploader(Device& device, QueueCounters& traffic);

  // With each of these, the source is free again on return. A pool shares out the copying.
  void write(DevicePointer target, const void* source, size_t bytes);
  void write(DevicePointer target, size_t count, size_t item_bytes,
             FunctionRef<void(size_t index, uint8_t* item)> fill, ThreadPool* pool);
  // Row groups of a matrix, rearranged into the order in which the shaders read them.
  void write(DevicePointer target, const Matrix& matrix, int first_group, int groups,
             ThreadPool* pool = nullptr);

  // Starts what has been written. All of it has arrived at the signal.
  Signal send();
  void flush() { stream_.wait(send().value); }

 private:
  struct Copy {
    VkBuffer target;
    VkBufferCopy range;
  };

  size_t half_bytes() const { return staging_->bytes() / 2; }
  // Returns how many items fit, at least one.
  size_t make_room(size_t item_bytes);
  uint8_t* stage(DevicePointer target, size_t bytes);

  std::optional<Buffer> staging_;
  Stream stream_;
  std::vector<Copy> copies_;
  size_t used_bytes_ = 0;  // of the half that the next batch will read
};

}  // namespace moe::vulkan
