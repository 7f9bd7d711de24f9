// A device's copy of the most recently read KV pages of one pool, for the layers that it runs.
//
// This is a write-through cache: a program writes each new position to the host's page too. So
// forks, rewinds and saves need nothing from the device, and a page that is missing here is simply
// uploaded. A batch that reads more pages than there are slots keeps as many here as fit.
#pragma once

#include <list>
#include <unordered_map>

#include "vulkan/device_context.h"

namespace moe::vulkan {

class KvMirror {
 public:
  explicit KvMirror(int slots) : slots_(slots) {}

  // Returns the layer's number within the mirror. Layers run in the order in which they are added.
  int add(size_t page_offset, size_t page_bytes, int window);
  int slots() const { return slots_; }
  void allocate(Device& device);

  // Brings in the pages that the batch reads, from that layer on.
  void prepare(const Batch& batch, int layer, Uploader& uploader);
  // For a page that the prepared batch reads. Returns 0 if it found no slot.
  Address address(int layer, size_t segment, int page) const;
  // For a batch that the CPU writes.
  void forget_written_pages(const Batch& batch);

 private:
  static constexpr int kNoSlot = -1;

  struct Layer {
    size_t page_offset;
    size_t page_bytes;
  };
  struct Slot {
    int number;
    uint64_t page = 0;   // its identity, or 0
    uint64_t batch = 0;  // the last to read it
  };
  struct Missing {
    uint64_t page;
    size_t entry;
    const uint8_t* bytes;  // null if nothing in it is worth copying
  };

  uint64_t identity_of(const Segment& segment, int page) const;
  // Returns the page's slot, if it has one.
  int touch(uint64_t page, uint64_t batch);
  int bring(const Missing& missing, uint64_t batch, Uploader& uploader);

  int slots_;
  int window_ = 0;  // the longest
  std::vector<Layer> layers_;
  std::deque<Buffer> buffers_;  // for each layer

  std::list<Slot> by_use_;  // the latest first
  std::unordered_map<uint64_t, std::list<Slot>::iterator> by_page_;
  uint64_t prepared_batch_ = 0;
  std::vector<int> table_;    // the slots of the prepared batch's pages
  std::vector<int> origins_;  // where each segment's page 0 would be in the table
  std::vector<Missing> missing_;
};

// The first page that a segment reads, through a window that is 0 for all positions.
inline int first_seen_page(const Segment& segment, int window) {
  return window > 0 ? std::max(0, segment.first_position + 1 - window) / kernels::kPageTokens : 0;
}

inline int end_page(const Segment& segment) {
  return static_cast<int>(pages_for(segment.first_position + segment.rows));
}

}  // namespace moe::vulkan
