#include "vulkan/uploader.h"

#include <cstring>

namespace moe::vulkan {

Uploader::Uploader(Device& device, QueueCounters& traffic)
    : stream_(device, Queue::kTransfer, traffic) {
  constexpr size_t kLeastBytes = 64 << 10;
  for (size_t bytes = MOE_UPLOAD_BYTES; !staging_; bytes /= 2) {
    try {
      staging_.emplace(device, bytes, Buffer::Side::kHost);
    } catch (const DeviceError& error) {
      if (!error.out_of_memory() || bytes <= kLeastBytes) throw;
    }
  }
}

size_t Uploader::make_room(size_t item_bytes) {
  if (used_bytes_ + item_bytes > half_bytes()) send();
  // The batch before the last has read this half.
  if (stream_.last_begun() > 1) stream_.wait(stream_.last_begun() - 1);
  return (half_bytes() - used_bytes_) / item_bytes;
}

uint8_t* Uploader::stage(DevicePointer target, size_t bytes) {
  const size_t offset = stream_.last_begun() % 2 * half_bytes() + used_bytes_;
  Copy* last = copies_.empty() ? nullptr : &copies_.back();
  if (last != nullptr && last->target == target.buffer->handle() &&
      last->range.dstOffset + last->range.size == target.offset) {
    last->range.size += bytes;
  } else {
    copies_.push_back({target.buffer->handle(), {offset, target.offset, bytes}});
  }
  used_bytes_ += bytes;
  return staging_->data() + offset;
}

void Uploader::write(DevicePointer target, const void* source, size_t bytes) {
  for (size_t done = 0, count = 0; done < bytes; done += count) {
    count = std::min(bytes - done, make_room(1));
    std::memcpy(stage(target + done, count), static_cast<const uint8_t*>(source) + done, count);
  }
}

void Uploader::write(DevicePointer target, size_t count, size_t item_bytes,
                     FunctionRef<void(size_t, uint8_t*)> fill, ThreadPool* pool) {
  if (item_bytes > half_bytes()) {
    std::vector<uint8_t> item(item_bytes);
    for (size_t index = 0; index < count; ++index) {
      fill(index, item.data());
      write(target + index * item_bytes, item.data(), item_bytes);
    }
    return;
  }
  for (size_t first = 0, some = 0; first < count; first += some) {
    some = std::min(count - first, make_room(item_bytes));
    uint8_t* items = stage(target + first * item_bytes, some * item_bytes);
    const auto fill_one = [&](int index, int /*thread*/) {
      fill(first + index, items + index * item_bytes);
    };
    if (pool != nullptr) {
      pool->run(static_cast<int>(some), fill_one);
    } else {
      for (int index = 0; index < static_cast<int>(some); ++index) fill_one(index, 0);
    }
  }
}

void Uploader::write(DevicePointer target, const Matrix& matrix, int first_group, int groups,
                     ThreadPool* pool) {
  const size_t bytes = matrix.group_bytes;
  const auto fill = [&](size_t index, uint8_t* joined) {
    const uint8_t* group =
        matrix.group_of((first_group + static_cast<int>(index)) * kernels::kRowGroup);
    const size_t code_bytes =
        matrix.format->join_strips(group + bytes, matrix.columns, joined + bytes);
    std::copy_n(group, bytes - code_bytes, joined);
  };
  write(target, groups, bytes, fill, pool);
}

Signal Uploader::send() {
  if (!copies_.empty()) {
    stream_.begin();
    for (const Copy& copy : copies_) {
      stream_.device().api().CmdCopyBuffer(stream_.commands(), staging_->handle(), copy.target, 1,
                                           &copy.range);
    }
    copies_.clear();
    used_bytes_ = 0;
    stream_.end();
    stream_.submit();
  }
  return stream_.signal_of(stream_.last_begun());
}

}  // namespace moe::vulkan
