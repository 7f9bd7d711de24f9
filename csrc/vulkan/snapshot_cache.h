// A device's copies of one block's part of the most recently used snapshots.
//
// A model's snapshot may have a hundred megabytes, too many to copy for each token, so this is a
// write-back cache. The host gets a snapshot when it is evicted while still in use, when it is
// saved, or when the CPU is to go on from it. One that only a failed device has is lost, and its
// sequence evaluates its tokens again.
#pragma once

#include <unordered_set>

#include "vulkan/program.h"

namespace moe::vulkan {

class SnapshotCache final : StateHolder {
 public:
  // Consecutive rows of one sequence. `from` is 0 at the start of a sequence.
  struct Step {
    Address from;
    Address to;
    int first_row;
    int rows;
  };

  // It needs two slots at least.
  SnapshotCache(const Layout& layout, size_t offset, size_t bytes, int slots);
  ~SnapshotCache();
  SnapshotCache(const SnapshotCache&) = delete;
  SnapshotCache& operator=(const SnapshotCache&) = delete;

  size_t slot_bytes() const { return aligned(bytes_); }
  void allocate(DeviceContext& context, StatePools& state);
  // Has `record` add the commands for each stretch of the batch, with the barriers between them.
  void advance(const Run& run, FunctionRef<void(const Step&)> record);
  void decline(const Batch& batch);

 private:
  struct Slot {
    uint8_t* snapshot = nullptr;
    uint64_t identity = 0;
    uint64_t last_use = 0;
  };

  void write_back(uint8_t* snapshot) override;
  bool has_lost(const uint8_t* snapshot) const override;

  DevicePointer pointer(const Slot& slot) const {
    return {&*buffer_, (&slot - slots_.data()) * slot_bytes()};
  }
  bool is_live(const Slot& slot) const;
  Slot* find(const uint8_t* snapshot);
  Slot& take(Recorder& recorder, const uint8_t* snapshot);
  Slot& bring(Recorder& recorder, const uint8_t* snapshot);
  void fetch(Recorder& recorder, const Slot& slot);

  size_t offset_;
  size_t bytes_;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  // The identities of the snapshots whose bytes have not reached the host.
  std::unordered_set<uint64_t> unwritten_;
  DeviceContext* context_ = nullptr;
  StatePools* state_ = nullptr;
  std::optional<Buffer> buffer_;
};

}  // namespace moe::vulkan
