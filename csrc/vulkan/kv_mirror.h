// A device's copy of the most recently read KV pages of one pool, for the layers that it runs.
//
// This is a write-through cache: a program writes each new position to the host's page too. So
// forks, rewinds and saves need nothing from the device, and a page that is missing here is simply
// uploaded.
#pragma once

#include <list>
#include <unordered_map>

#include "layers/mixers/paged_cache.h"
#include "vulkan/device_context.h"

namespace moe::vulkan {

class KvMirror {
 public:
  // Where a segment's pages are in the table.
  struct Span {
    int first_page;
    int first_entry;
  };

  explicit KvMirror(int slots) : slots_(slots) {}

  // Returns the layer's number within the mirror. Layers run in the order in which they are added.
  int add(const PagedCache& cache);
  bool empty() const { return layers_.empty(); }
  size_t slots() const { return slots_; }
  // The table is longer than the slots, since a shared page has an entry for each sequence.
  size_t most_entries() const { return 4 * slots(); }

  void allocate(Device& device, Uploader& uploader);
  Address address(int layer) const { return buffers_[layer].address(); }

  // Brings in all pages that the batch reads. Returns false if they do not fit, or if `wanted` is
  // false: the CPU then attends, for the rest of the batch's layers too.
  bool prepare(const Batch& batch, int layer, bool wanted);
  // Each page's slot, and a span for each segment.
  std::span<const Word> table() const { return table_; }
  std::span<const Span> spans() const { return spans_; }

 private:
  struct Slot {
    Word number;
    uint64_t page = 0;   // its identity, or 0
    uint64_t batch = 0;  // the last to read it
  };
  struct Missing {
    uint64_t page;
    size_t entry;
    const uint8_t* bytes;  // null if nothing in it is worth copying
  };

  uint64_t identity_of(const Segment& segment, int page) const;
  bool find_pages(const Batch& batch, int layer);
  void bring_missing_pages(const Batch& batch);
  void forget_written_pages(const Batch& batch);

  int slots_;
  int window_ = 0;  // the longest
  std::vector<const PagedCache*> layers_;
  std::deque<Buffer> buffers_;  // for each layer
  Uploader* uploader_ = nullptr;

  std::list<Slot> by_use_;  // the latest first
  std::unordered_map<uint64_t, std::list<Slot>::iterator> by_page_;
  uint64_t prepared_batch_ = 0;
  bool fits_ = false;
  std::vector<Word> table_;
  std::vector<Span> spans_;
  std::vector<Missing> missing_;
};

}  // namespace moe::vulkan
