#include "vulkan/expert_tier.h"

#include "platform/thread.h"

namespace moe::vulkan {

ExpertTier::ExpertTier(const Experts& experts, std::span<const moe_expert_pool> pools,
                       Counters& counters)
    : experts_(experts), counters_(counters), entries_(experts.catalog.size()) {
  for (const moe_expert_pool& plan : pools) {
    require(plan.slots >= 0 && plan.slot_bytes > 0, "a pool of Experts has no size");
    pools_.emplace_back().plan = plan;
  }
}

ExpertTier::~ExpertTier() {
  stopping_ = true;
  if (worker_.joinable()) worker_.join();
}

bool ExpertTier::add(int share, const ExpertLayer& layer, const SlotLayout& layout) {
  for (Pool& pool : pools_) {
    if (pool.plan.share != share || pool.plan.slot_bytes != layout.bytes) continue;
    for (Entry& entry : std::span(entries_).subspan(layer.first_key, layer.count)) {
      entry.pool = &pool;
      entry.layout = &layout;
    }
    return true;
  }
  return false;
}

void ExpertTier::fill(Pool& pool, Device& device) {
  const size_t slot_bytes = pool.plan.slot_bytes;
  const size_t wanted = std::exchange(pool.plan.slots, 0);
  pool.free_slots.reserve(wanted);
  for (size_t count = device.largest_buffer_bytes() / slot_bytes;;) {
    count = std::min(count, wanted - pool.free_slots.size());
    if (count == 0) break;
    try {
      pool.buffers.emplace_back(device, count * slot_bytes, Buffer::Side::kDevice);
    } catch (const DeviceError& error) {
      if (!error.out_of_memory()) throw;
      count /= 2;
      continue;
    }
    for (size_t slot = 0; slot < count; ++slot) {
      pool.free_slots.push_back({&pool.buffers.back(), slot * slot_bytes});
    }
  }
  // A device that refused is full now, and its driver needs room too.
  const size_t taken = pool.free_slots.size();
  while (taken < wanted && pool.buffers.size() > 1 && pool.free_slots.size() > taken * 7 / 8) {
    std::erase_if(pool.free_slots,
                  [&](const auto& slot) { return slot.buffer == &pool.buffers.back(); });
    pool.buffers.pop_back();
  }
  pool.plan.slots = static_cast<int32_t>(pool.free_slots.size());
}

bool ExpertTier::allocate(int share, DeviceContext& context, Uploader& uploader) {
  bool any = false;
  for (Pool& pool : pools_) {
    if (pool.plan.share != share) continue;
    pool.context = &context;
    pool.uploader = &uploader;
    fill(pool, context.device());
    any = true;
  }
  return any;
}

void ExpertTier::upload(Pool& pool, std::span<const int> keys) {
  std::vector<Entry*> arriving;
  arriving.reserve(keys.size());
  for (const int key : keys) {
    Entry& entry = entries_[key];
    if (entry.pool != &pool || entry.slot.buffer != nullptr) continue;
    if (pool.free_slots.empty() || stopping_ || !pool.context->works()) break;
    experts_.store->lend(key, [&](const FeedForward& weights) {
      entry.slot = pool.free_slots.back();
      pool.free_slots.pop_back();
      entry.layout->upload(weights, *pool.uploader, entry.slot);
      arriving.push_back(&entry);
    });
  }
  if (arriving.empty()) return;
  pool.uploader->flush();
  for (Entry* entry : arriving)
    entry->address.store(entry->slot.address(), std::memory_order_release);
  counters_.expert_uploads += arriving.size();
  counters_.expert_upload_bytes += arriving.size() * pool.plan.slot_bytes;
}

void ExpertTier::admit(std::span<const int> evicted, std::vector<int> admitted, OnDone on_done) {
  require(!busy_, "the devices are still admitting other Experts");
  if (worker_.joinable()) worker_.join();
  for (const int key : evicted) {
    Entry& entry = entries_[key];
    if (entry.slot.buffer == nullptr) continue;
    entry.address = 0;
    entry.pool->free_slots.push_back(std::exchange(entry.slot, {}));
  }
  const auto work = [this, keys = std::move(admitted), on_done = std::move(on_done)] {
    platform::prepare_thread("moe-upload");
    std::exception_ptr failure;
    for (Pool& pool : pools_) {
      try {
        upload(pool, keys);
      } catch (const DeviceError& error) {
        pool.context->fail(error);
      } catch (...) {
        failure = std::current_exception();
      }
    }
    busy_ = false;
    on_done(failure);
  };
  busy_ = true;
  try {
    worker_ = std::thread(work);
  } catch (...) {
    busy_ = false;
    throw;
  }
}

void ExpertTier::describe(std::span<uint8_t> held, std::span<int32_t> slots) const {
  for (size_t key = 0; key < std::min(held.size(), entries_.size()); ++key) {
    held[key] = entries_[key].address != 0 && entries_[key].pool->context->works() ? 1 : 0;
  }
  for (size_t index = 0; index < std::min(slots.size(), pools_.size()); ++index) {
    slots[index] = pools_[index].context->works() ? pools_[index].plan.slots : 0;
  }
}

uint64_t ExpertTier::held_bytes() const {
  uint64_t bytes = 0;
  for (const Entry& entry : entries_) {
    if (entry.address != 0 && entry.pool->context->works()) bytes += entry.layout->bytes;
  }
  return bytes;
}

}  // namespace moe::vulkan
