// The Experts that a model's devices hold, in pools of equal slots. The host decides which.
//
// An Expert is evicted on the engine thread, between runs, and uploaded on the tier's own thread.
// Its address is published only once all of its bytes are on the device.
#pragma once

#include <functional>
#include <thread>

#include "vulkan/device_context.h"
#include "vulkan/slot_layout.h"

namespace moe::vulkan {

class ExpertTier {
 public:
  using OnDone = std::function<void(const std::exception_ptr& failure)>;

  ExpertTier(const Experts& experts, std::span<const moe_expert_pool> pools, Counters& counters);
  ~ExpertTier();
  ExpertTier(const ExpertTier&) = delete;
  ExpertTier& operator=(const ExpertTier&) = delete;

  // Returns false if that share has no pool with such slots. The layout must outlive the tier.
  bool add(int share, const ExpertLayer& layer, const SlotLayout& layout);
  // A pool makes do with fewer slots if the driver refuses. Returns false if the share has none.
  bool allocate(int share, DeviceContext& context, Uploader& uploader);

  // Returns 0 unless the Expert is on a device.
  Address address(int key) const { return entries_[key].address.load(std::memory_order_acquire); }
  // Keys that are held already, that have no free slot or that cannot be read are passed over.
  void admit(std::span<const int> evicted, std::vector<int> admitted, OnDone on_done);

  void describe(std::span<uint8_t> held, std::span<int32_t> slots) const;
  uint64_t held_bytes() const;

 private:
  struct Pool {
    moe_expert_pool plan;
    DeviceContext* context = nullptr;
    Uploader* uploader = nullptr;
    std::deque<Buffer> buffers{};
    std::vector<DevicePointer> free_slots{};
  };
  struct Entry {
    Pool* pool = nullptr;
    const SlotLayout* layout = nullptr;
    DevicePointer slot{};
    std::atomic<Address> address{0};
  };

  static void fill(Pool& pool, Device& device);
  void upload(Pool& pool, std::span<const int> keys);

  const Experts& experts_;
  Counters& counters_;
  std::deque<Pool> pools_;
  std::vector<Entry> entries_;
  std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  std::thread worker_;
};

}  // namespace moe::vulkan
