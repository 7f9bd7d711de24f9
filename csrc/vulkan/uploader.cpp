#include "vulkan/uploader.h"

#include <cstring>

namespace moe::vulkan {

Uploader::Uploader(Device& device, QueueCounters& traffic)
    : stream_(device, traffic), commands_(stream_.allocate()) {
  constexpr size_t kLeastBytes = 64 << 10;
  for (size_t bytes = MOE_UPLOAD_BYTES; !staging_; bytes /= 2) {
    try {
      staging_.emplace(device, bytes, Buffer::Side::kHost);
    } catch (const DeviceError& error) {
      if (!error.out_of_memory() || bytes <= kLeastBytes) throw;
    }
  }
}

void Uploader::write(DevicePointer target, const void* source, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    if (used_bytes_ == staging_->bytes()) flush();
    const size_t count = std::min(bytes - done, staging_->bytes() - used_bytes_);
    std::memcpy(staging_->data() + used_bytes_, static_cast<const uint8_t*>(source) + done, count);
    const Copy copy{target.buffer->handle(), {used_bytes_, target.offset + done, count}};
    Copy* last = copies_.empty() ? nullptr : &copies_.back();
    if (last != nullptr && last->target == copy.target &&
        last->range.dstOffset + last->range.size == copy.range.dstOffset) {
      last->range.size += count;
    } else {
      copies_.push_back(copy);
    }
    used_bytes_ += count;
    done += count;
  }
}

void Uploader::write(DevicePointer target, const Matrix& matrix, int first_group, int groups) {
  const size_t bytes = matrix.group_bytes;
  group_.resize(bytes);
  for (int index = 0; index < groups; ++index) {
    const uint8_t* group = matrix.group_of((first_group + index) * kernels::kRowGroup);
    const size_t code_bytes =
        matrix.format->join_strips(group + bytes, matrix.columns, group_.data() + bytes);
    std::copy_n(group, bytes - code_bytes, group_.data());
    write(target + index * bytes, group_.data(), bytes);
  }
}

void Uploader::flush() {
  if (copies_.empty()) return;
  stream_.record(commands_, [&] {
    for (const Copy& copy : copies_) {
      stream_.device().api().CmdCopyBuffer(commands_, staging_->handle(), copy.target, 1,
                                           &copy.range);
    }
  });
  copies_.clear();
  used_bytes_ = 0;
  stream_.submit(commands_);
  stream_.wait();
}

}  // namespace moe::vulkan
