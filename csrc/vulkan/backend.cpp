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
struct Site {
  Site(Device& device, const Placing& placing, int number, ExpertTier& tier, Counters& counters)
      : set(placing.network, placing.experts.catalog, placing.shares[number], number, &tier) {
    if (set.programs().empty()) return;
    station.emplace(device, set.inventory(), counters);
    background.emplace(device, counters.uploads);
    set.inventory().weights.upload(device, *background, placing.carry_on);
    for (KvMirror& mirror : set.mirrors()) {
      if (mirror.empty()) continue;
      if (!foreground) foreground.emplace(device, counters.passes);
      mirror.allocate(device, *foreground);
    }
    for (const auto& program : set.programs()) {
      placing.carry_on();
      program->record(*station);
    }
  }

  ProgramSet set;
  std::optional<Station> station;
  std::optional<Uploader> background;  // for the load, and then for Experts
  std::optional<Uploader> foreground;  // for KV pages, which a pass waits for
};

class Sites final : public Backend {
 public:
  Sites(Devices devices, const Placing& placing)
      : devices_(std::move(devices)), tier_(placing.experts, placing.pools, counters_) {
    const auto count = static_cast<int>(placing.shares.size());
    for (int number = 0; number < count; ++number) {
      Device& device = numbered(devices_, placing.shares[number].device);
      sites_.emplace_back(device, placing, number, tier_, counters_);
    }
    for (const moe_expert_pool& pool : placing.pools) {
      require(pool.share >= 0 && pool.share < count && sites_[pool.share].station,
              "a pool of Experts belongs to no share");
    }
    // Last, since the pools alone can make do with less.
    for (int number = 0; number < count; ++number) {
      Site& site = sites_[number];
      if (site.station && !tier_.allocate(number, *site.station, *site.background)) {
        site.background.reset();
      }
    }
    for (const Site& site : sites_) {
      for (const auto& program : site.set.programs()) program->take_over();
    }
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

 private:
  Devices devices_;
  Counters counters_;
  std::deque<Site> sites_;
  ExpertTier tier_;  // its thread uses the sites, so it goes first
};

class Loader final : public Driver {
 public:
  explicit Loader(const char* library) : instance_(std::make_shared<Instance>(library)) {}

  const moe_device_info* hardware(int index) const override {
    const std::span<const Hardware> all = instance_->hardware();
    return static_cast<size_t>(index) < all.size() ? &all[index].info : nullptr;
  }
  void open(int index) override {
    const moe_device_info* info = hardware(index);
    require(info != nullptr && info->lacks[0] == 0, "that device cannot be used");
    devices_.push_back(std::make_shared<Device>(instance_, instance_->hardware()[index]));
  }
  moe_device_speed probe(const Compute& compute, int device, size_t host_bytes) const override {
    return measure_speed(compute, numbered(devices_, device), host_bytes);
  }
  std::unique_ptr<Backend> place(const Placing& placing) const override {
    return std::make_unique<Sites>(devices_, placing);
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
