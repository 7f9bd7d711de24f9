// A network together with the memory it runs in, and the loading of both.
//
// The host builds a model on one thread. Once loaded, it belongs to the engine thread, except
// for what it reports.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "engine/engine.h"
#include "engine/sampler.h"
#include "vulkan/backend.h"

namespace moe {

class Model {
 public:
  Model(const Engine& engine, const moe_model_options& options);
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  // Throws once loading has begun.
  Network& network_to_build();
  moe_footprint measure();
  uint64_t measure_scratch(int step_tokens);
  moe_device_needs measure_share(int step_tokens, const moe_device_share& share);
  // Works on a thread of its own, so that other models keep running.
  void load(const moe_placement& placement, uint64_t ticket);
  void abandon_load() { abandoned_ = true; }

  bool loaded() const { return loaded_.load(); }
  Network& network() { return network_; }
  std::span<const Sampler> samplers() const { return samplers_; }
  const std::shared_ptr<StatePools>& pools() const { return pools_; }
  // Whether a step has the residual for passes that may pause.
  std::atomic<bool>& has_long_step() { return has_long_step_; }
  void charge_for_host(uint64_t bytes);
  void count_step() { ++steps_; }
  void warm(std::span<const int> keys, uint32_t request, uint64_t ticket);
  void admit(std::span<const int> evicted, std::span<const int> admitted, uint64_t ticket);

  // Null unless the model is loaded, and uses devices.
  vulkan::Backend* backend() const { return loaded() ? backend_.get() : nullptr; }
  moe_io io() const { return io_; }
  std::span<const std::atomic<uint64_t>> expert_tokens() const;
  moe_statistics statistics() const;

 private:
  size_t take_scratch(uint8_t* base);
  void take_memory(const moe_placement& placement);
  void read_weights(const moe_placement& placement, uint64_t ticket);
  void use_devices();

  int threads_;
  std::shared_ptr<Budget> budget_;
  std::shared_ptr<Events> events_;
  std::optional<Charge> charge_;
  std::optional<Charge> host_charge_;
  std::atomic<uint64_t> charged_bytes_{0};
  ModelFiles files_;
  WeightSet weights_;
  Experts experts_;
  Network network_;
  std::vector<Sampler> samplers_;
  std::optional<platform::Memory> scratch_;
  std::shared_ptr<StatePools> pools_;
  std::shared_ptr<vulkan::Driver> driver_;
  std::vector<moe_device_share> shares_;
  std::vector<moe_expert_pool> expert_pools_;
  std::unique_ptr<vulkan::Backend> backend_;

  std::thread loader_;
  std::atomic<bool> abandoned_{false};
  std::atomic<bool> loaded_{false};
  std::atomic<bool> has_long_step_{false};
  std::atomic<moe_io> io_{MOE_IO_AUTO};
  std::atomic<uint64_t> steps_{0};
};

}  // namespace moe
