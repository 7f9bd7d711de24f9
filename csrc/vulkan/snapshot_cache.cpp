#include "vulkan/snapshot_cache.h"

namespace moe::vulkan {

SnapshotCache::SnapshotCache(const Layout& layout, size_t offset, size_t bytes, int slots)
    : offset_(offset), bytes_(bytes), slots_(slots) {
  layout.pin(bytes);
}

SnapshotCache::~SnapshotCache() {
  if (state_ != nullptr) std::erase(state_->holders, static_cast<StateHolder*>(this));
}

void SnapshotCache::allocate(DeviceContext& context, StatePools& state) {
  buffer_.emplace(context.device(), slots_.size() * slot_bytes(), Buffer::Side::kDevice);
  context_ = &context;
  state.holders.push_back(this);
  state_ = &state;
}

bool SnapshotCache::is_live(const Slot& slot) const {
  return slot.snapshot != nullptr && state_->carried.holds(slot.snapshot, slot.identity);
}

SnapshotCache::Slot* SnapshotCache::find(const uint8_t* snapshot) {
  const uint64_t identity = state_->carried.identity(snapshot);
  const auto found = std::find_if(slots_.begin(), slots_.end(),
                                  [&](const Slot& slot) { return slot.identity == identity; });
  if (found == slots_.end()) return nullptr;
  found->last_use = ++uses_;
  return &*found;
}

void SnapshotCache::fetch(Recorder& recorder, const Slot& slot) {
  const Staged staged = recorder.fetch(pointer(slot), bytes_);
  recorder.then([this, slot, staged] {
    std::copy_n(staged.data, bytes_, slot.snapshot + offset_);
    unwritten_.erase(slot.identity);
  });
}

SnapshotCache::Slot& SnapshotCache::take(Recorder& recorder, const uint8_t* snapshot) {
  auto slot =
      std::find_if(slots_.begin(), slots_.end(), [&](const Slot& each) { return !is_live(each); });
  if (slot != slots_.end()) {
    unwritten_.erase(slot->identity);
  } else {
    slot = std::min_element(slots_.begin(), slots_.end(), [](const Slot& one, const Slot& other) {
      return one.last_use < other.last_use;
    });
    recorder.barrier();  // this very batch may have used it
    if (unwritten_.contains(slot->identity)) fetch(recorder, *slot);
    recorder.barrier();
  }
  // Only a snapshot that a pass has written is ever written back.
  return *slot = {const_cast<uint8_t*>(snapshot), state_->carried.identity(snapshot), ++uses_};
}

SnapshotCache::Slot& SnapshotCache::bring(Recorder& recorder, const uint8_t* snapshot) {
  if (Slot* known = find(snapshot)) return *known;
  // If it was evicted a moment ago, it is still on its way to the host.
  if (unwritten_.contains(state_->carried.identity(snapshot))) recorder.finish();
  Slot& slot = take(recorder, snapshot);
  recorder.send(pointer(slot), std::span(snapshot + offset_, bytes_));
  recorder.barrier();
  return slot;
}

void SnapshotCache::advance(const Run& run, FunctionRef<void(const Step&)> record) {
  for (const Segment& segment : run.batch().segments) {
    int row = segment.first_row;
    for (const Stretch& stretch : segment.sequence->stretches()) {
      if (row > segment.first_row) run.recorder.barrier();
      const Address from =
          stretch.first_position > 0 ? pointer(bring(run.recorder, stretch.from)).address() : 0;
      const Slot& to = take(run.recorder, stretch.to);
      unwritten_.insert(to.identity);
      const int rows = stretch.end_position - stretch.first_position;
      record({from, pointer(to).address(), row, rows});
      row += rows;
    }
  }
}

void SnapshotCache::decline(const Batch& batch) {
  for (const Segment& segment : batch.segments) {
    const std::span<const Stretch> stretches = segment.sequence->stretches();
    write_back(const_cast<uint8_t*>(stretches.front().from));
    for (const Stretch& stretch : stretches) {
      unwritten_.erase(state_->carried.identity(stretch.to));
      if (Slot* slot = find(stretch.to)) *slot = {};
    }
  }
}

void SnapshotCache::write_back(uint8_t* snapshot) {
  if (!unwritten_.contains(state_->carried.identity(snapshot))) return;
  context_->attempt(nullptr, nullptr,
                    [&](Recorder& recorder) { fetch(recorder, *find(snapshot)); });
}

bool SnapshotCache::has_lost(const uint8_t* snapshot) const {
  return !context_->works() && unwritten_.contains(state_->carried.identity(snapshot));
}

}  // namespace moe::vulkan
