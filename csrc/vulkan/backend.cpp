#include "vulkan/backend.h"

#include "vulkan/probe.h"
#include "vulkan/program_set.h"

namespace moe::vulkan {
namespace {

using Devices = std::vector<std::shared_ptr<Device>>;

Device& numbered(const Devices& devices, int number) {
  require(static_cast<size_t>(number) < devices.size(), "there is no such open device");
  return *devices[number];
}

// One device's share of a model.
struct DeviceShare {
  DeviceShare(Device& device, const Placement& placement, int number, ExpertTier& tier,
              Counters& counters)
      : set(placement.network, placement.experts.catalog, placement.shares[number], number, &tier),
        context(device, set.requirements(), counters),
        background(std::in_place, device, counters.uploads) {
    set.requirements().weights.upload(device, *background, placement.check_abandoned);
    set.allocate(context, placement.state, placement.check_abandoned);
  }

  ProgramSet set;
  DeviceContext context;
  std::optional<Uploader> background;  // for the load, and then for the cache of Experts
};

class VulkanBackend final : public Backend {
 public:
  VulkanBackend(Devices devices, const Placement& placement)
      : devices_(std::move(devices)), tier_(placement.experts, placement.pools, counters_) {
    const auto count = static_cast<int>(placement.shares.size());
    for (int number = 0; number < count; ++number) {
      Device& device = numbered(devices_, placement.shares[number].device);
      shares_.emplace_back(device, placement, number, tier_, counters_);
    }
    for (const moe_expert_pool& pool : placement.pools) {
      require(pool.share >= 0 && pool.share < count, "a pool of Experts belongs to no share");
    }
    // Last, since the pools alone can make do with less.
    for (int number = 0; number < count; ++number) {
      DeviceShare& share = shares_[number];
      if (!tier_.allocate(number, share.context, *share.background)) share.background.reset();
    }
    for (DeviceShare& share : shares_) share.set.install();
  }

  void admit(std::span<const int> evicted, std::vector<int> admitted, OnDone on_done) override {
    tier_.admit(evicted, std::move(admitted), std::move(on_done));
  }
  void describe_experts(std::span<uint8_t> held, std::span<int32_t> slots) const override {
    tier_.describe(held, slots);
  }
  void report(moe_statistics& statistics) const override {
    counters_.report(statistics);
    statistics.device_expert_bytes = tier_.held_bytes();
  }
  void time_shaders(bool on) override { counters_.shader_times.is_on = on; }
  bool report_shader(int index, moe_shader_time& time) const override {
    return counters_.shader_times.report(index, time);
  }

 private:
  Devices devices_;
  Counters counters_;
  std::deque<DeviceShare> shares_;
  ExpertTier tier_;  // destroyed first, since its thread uses the shares
};

class Loader final : public Driver {
 public:
  explicit Loader(const char* library) : instance_(std::make_shared<Instance>(library)) {}

  const moe_device_info* hardware(int index) const override {
    const std::span<const PhysicalDevice> all = instance_->hardware();
    return static_cast<size_t>(index) < all.size() ? &all[index].info : nullptr;
  }
  void open(int index, double patience_seconds) override {
    const moe_device_info* info = hardware(index);
    require(info != nullptr && info->lacks[0] == 0, "that device cannot be used");
    devices_.push_back(std::make_shared<Device>(instance_, instance_->hardware()[index],
                                                Seconds(patience_seconds)));
  }
  moe_device_speed probe(const Compute& compute, int device, size_t host_bytes) const override {
    return measure_speed(compute, numbered(devices_, device), host_bytes);
  }
  std::unique_ptr<Backend> place(const Placement& placement) const override {
    return std::make_unique<VulkanBackend>(devices_, placement);
  }

 private:
  std::shared_ptr<const Instance> instance_;
  Devices devices_;
};

}  // namespace

bool is_built() { return true; }

std::shared_ptr<Driver> open_driver(const char* loader) { return std::make_shared<Loader>(loader); }

moe_device_needs measure(Network& network, const ExpertCatalog& catalog,
                         const moe_device_share& share) {
  return ProgramSet(network, catalog, share, 0, nullptr).needs();
}

}  // namespace moe::vulkan
