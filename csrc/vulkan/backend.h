// The Vulkan backend as the engine sees it. This file needs no Vulkan headers: a build without them
// has absent.cpp behind it.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "layers/network/network.h"

namespace moe::vulkan {

// The parts of one model that devices run. Destroy it before the network, the Experts and the
// state.
class Backend {
 public:
  using OnDone = std::function<void(const std::exception_ptr& failure)>;

  virtual ~Backend() = default;

  // Evicts and uploads Experts. Call it on the engine thread, with one call pending at a time.
  // `on_done` is called from another thread.
  virtual void admit(std::span<const int> evicted, std::vector<int> admitted, OnDone on_done) = 0;
  // The others may be called from any thread.
  virtual void describe_experts(std::span<uint8_t> held, std::span<int32_t> slots) const = 0;
  virtual void report(moe_statistics& statistics) const = 0;
  virtual void time_shaders(bool on) = 0;
  // Returns false if `index` is past the last.
  virtual bool report_shader(int index, moe_shader_time& time) const = 0;
};

struct Placement {
  Network& network;  // loaded
  const Experts& experts;
  StatePools& state;
  std::span<const moe_device_share> shares;
  std::span<const moe_expert_pool> pools;
  FunctionRef<void()> check_abandoned;  // throws to give up
};

// The Vulkan loader, and the open devices, which are numbered in the order of opening.
class Driver {
 public:
  virtual ~Driver() = default;

  // Returns null if `index` is past the last physical device.
  virtual const moe_device_info* hardware(int index) const = 0;
  // `open` and `probe` are called on the engine thread, before any model is placed.
  virtual void open(int index, double patience_seconds) = 0;
  virtual moe_device_speed probe(const Compute& compute, int device, size_t host_bytes) const = 0;
  // If it throws, the network is as it was.
  virtual std::unique_ptr<Backend> place(const Placement& placement) const = 0;
};

bool is_built();
std::shared_ptr<Driver> open_driver(const char* loader);
// The network's scratch must have been measured.
moe_device_needs measure(Network& network, const ExpertCatalog& catalog,
                         const moe_device_share& share);

}  // namespace moe::vulkan
