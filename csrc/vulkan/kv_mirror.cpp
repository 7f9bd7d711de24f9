#include "vulkan/kv_mirror.h"

namespace moe::vulkan {

using kernels::kPageTokens;

int KvMirror::add(size_t page_offset, size_t page_bytes, int window) {
  window_ = std::max(window_, window);
  layers_.push_back({page_offset, page_bytes});
  return static_cast<int>(layers_.size()) - 1;
}

void KvMirror::allocate(Device& device) {
  if (layers_.empty()) return;
  for (const Layer& layer : layers_) {
    buffers_.emplace_back(device, layer.page_bytes * slots_, Buffer::Side::kDevice);
  }
  for (int number = 0; number < slots_; ++number) by_use_.push_back({number});
  by_page_.reserve(slots_);
}

uint64_t KvMirror::identity_of(const Segment& segment, int page) const {
  const StatePools& pools = *segment.sequence->pools();
  return (window_ > 0 ? pools.window_pages : pools.pages)
      .identity(segment.sequence->pages(window_ > 0)[page]);
}

int KvMirror::touch(uint64_t page, uint64_t batch) {
  const auto known = by_page_.find(page);
  if (known == by_page_.end()) return kNoSlot;
  known->second->batch = batch;
  by_use_.splice(by_use_.begin(), by_use_, known->second);
  return known->second->number;
}

// It evicts no page of the same batch, which would only have to come back.
int KvMirror::bring(const Missing& missing, uint64_t batch, Uploader& uploader) {
  const auto slot = std::prev(by_use_.end());
  if (!by_page_.contains(missing.page) && slot->batch != batch) {
    by_page_.erase(std::exchange(slot->page, missing.page));
    by_page_.emplace(missing.page, slot);
    for (size_t index = 0; missing.bytes != nullptr && index < layers_.size(); ++index) {
      const auto [offset, bytes] = layers_[index];
      uploader.write({&buffers_[index], slot->number * bytes}, missing.bytes + offset, bytes);
    }
  }
  return touch(missing.page, batch);
}

void KvMirror::prepare(const Batch& batch, int layer, Uploader& uploader) {
  if (std::exchange(prepared_batch_, batch.number) == batch.number) return;
  table_.clear();
  origins_.clear();
  missing_.clear();
  for (const Segment& segment : batch.segments) {
    const int first = first_seen_page(segment, window_);
    origins_.push_back(static_cast<int>(table_.size()) - first);
    for (int page = first; page < end_page(segment); ++page) {
      const uint64_t identity = identity_of(segment, page);
      table_.push_back(touch(identity, batch.number));
      if (table_.back() != kNoSlot) continue;
      // From the second layer on, even a new page holds what the first has written.
      const bool blank = layer == 0 && page * kPageTokens >= segment.first_position;
      const uint8_t* bytes = segment.sequence->pages(window_ > 0)[page];
      missing_.push_back({identity, table_.size() - 1, blank ? nullptr : bytes});
    }
  }
  for (const Missing& missing : missing_)
    table_[missing.entry] = bring(missing, batch.number, uploader);
  uploader.flush();
}

Address KvMirror::address(int layer, size_t segment, int page) const {
  const int slot = table_[origins_[segment] + page];
  return slot == kNoSlot ? 0 : buffers_[layer].address() + slot * layers_[layer].page_bytes;
}

void KvMirror::forget_written_pages(const Batch& batch) {
  prepared_batch_ = 0;
  for (const Segment& segment : batch.segments) {
    for (int page = segment.first_position / kPageTokens; page < end_page(segment); ++page) {
      const auto known = by_page_.find(identity_of(segment, page));
      if (known == by_page_.end()) continue;
      *known->second = {known->second->number};
      by_use_.splice(by_use_.end(), by_use_, known->second);
      by_page_.erase(known);
    }
  }
}

}  // namespace moe::vulkan
