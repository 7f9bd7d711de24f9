#include "vulkan/kv_mirror.h"

namespace moe::vulkan {

using kernels::kPageTokens;

int KvMirror::add(const PagedCache& cache) {
  window_ = std::max(window_, cache.shape().window);
  layers_.push_back(&cache);
  return static_cast<int>(layers_.size()) - 1;
}

void KvMirror::allocate(Device& device, Uploader& uploader) {
  uploader_ = &uploader;
  for (const PagedCache* cache : layers_) {
    buffers_.emplace_back(device, cache->page_bytes() * slots_, Buffer::Side::kDevice);
  }
  for (int number = 0; number < slots_; ++number) by_use_.push_back({static_cast<Word>(number)});
  by_page_.reserve(slots_);
  table_.reserve(most_entries());
}

uint64_t KvMirror::identity_of(const Segment& segment, int page) const {
  const StatePools& pools = *segment.sequence->pools();
  return (window_ > 0 ? pools.window_pages : pools.pages)
      .identity(segment.sequence->pages(window_ > 0)[page]);
}

// Evicts nothing, so a batch that does not fit costs the others no page.
bool KvMirror::find_pages(const Batch& batch, int layer) {
  table_.clear();
  spans_.clear();
  missing_.clear();
  int pages = 0;
  for (const Segment& segment : batch.segments) {
    const int first_seen = window_ > 0 ? std::max(0, segment.first_position + 1 - window_) : 0;
    const auto end = static_cast<int>(pages_for(segment.first_position + segment.rows));
    spans_.push_back({first_seen / kPageTokens, static_cast<int>(table_.size())});
    for (int page = first_seen / kPageTokens; page < end; ++page) {
      if (table_.size() == most_entries()) return false;
      const uint64_t identity = identity_of(segment, page);
      const auto known = by_page_.find(identity);
      if (known == by_page_.end()) {
        // From the second layer on, even a new page holds what the first has written.
        const bool blank = layer == 0 && page * kPageTokens >= segment.first_position;
        const uint8_t* bytes = segment.sequence->pages(window_ > 0)[page];
        missing_.push_back({identity, table_.size(), blank ? nullptr : bytes});
        table_.push_back(kNoSlot);
        continue;
      }
      pages += std::exchange(known->second->batch, batch.number) != batch.number ? 1 : 0;
      by_use_.splice(by_use_.begin(), by_use_, known->second);
      table_.push_back(known->second->number);
    }
  }
  std::sort(missing_.begin(), missing_.end(),
            [](const Missing& first, const Missing& second) { return first.page < second.page; });
  for (size_t i = 0; i < missing_.size(); ++i) {
    pages += i == 0 || missing_[i].page != missing_[i - 1].page ? 1 : 0;
  }
  return pages <= slots_;
}

void KvMirror::bring_missing_pages(const Batch& batch) {
  for (const Missing& missing : missing_) {
    if (!by_page_.contains(missing.page)) {
      const auto slot = std::prev(by_use_.end());
      by_page_.erase(std::exchange(slot->page, 0));
      for (size_t layer = 0; missing.bytes != nullptr && layer < layers_.size(); ++layer) {
        const size_t bytes = layers_[layer]->page_bytes();
        uploader_->write({&buffers_[layer], slot->number * bytes},
                         missing.bytes + layers_[layer]->page_offset(), bytes);
      }
      by_page_.emplace(missing.page, slot);
      *slot = {slot->number, missing.page, batch.number};
      by_use_.splice(by_use_.begin(), by_use_, slot);
    }
    table_[missing.entry] = by_page_.at(missing.page)->number;
  }
  uploader_->flush();
}

void KvMirror::forget_written_pages(const Batch& batch) {
  for (const Segment& segment : batch.segments) {
    const auto end = static_cast<int>(pages_for(segment.first_position + segment.rows));
    for (int page = segment.first_position / kPageTokens; page < end; ++page) {
      const auto known = by_page_.find(identity_of(segment, page));
      if (known == by_page_.end()) continue;
      known->second->page = 0;
      by_use_.splice(by_use_.end(), by_use_, known->second);
      by_page_.erase(known);
    }
  }
}

bool KvMirror::prepare(const Batch& batch, int layer, bool wanted) {
  if (batch.number == prepared_batch_) return fits_;
  fits_ = wanted && find_pages(batch, layer);
  if (fits_) {
    bring_missing_pages(batch);
  } else {
    forget_written_pages(batch);
  }
  prepared_batch_ = batch.number;
  return fits_;
}

}  // namespace moe::vulkan
