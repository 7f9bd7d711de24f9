// A network together with the memory it runs in, and the loading of both.
//
// The host builds a model on one thread. Once loaded, it belongs to the engine thread, except
// for its statistics.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "engine/engine.h"
#include "engine/sampler.h"
#include "layers/network.h"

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
  // Charges the budget now, and reads on a thread of its own so that other models keep running.
  void load(uint64_t host_bytes, uint64_t ticket);
  void abandon_load() { abandoned_ = true; }

  bool loaded() const { return loaded_.load(); }
  Network& network() { return network_; }
  std::span<const Sampler> samplers() const { return samplers_; }
  const std::shared_ptr<PagePool>& pages() const { return pages_; }
  void count_step() { ++steps_; }
  moe_statistics statistics() const;

 private:
  size_t take_scratch(uint8_t* base);
  void read_weights(uint64_t ticket);

  int threads_;
  std::shared_ptr<Budget> budget_;
  std::shared_ptr<Events> events_;
  std::optional<Charge> charge_;
  uint64_t charged_bytes_ = 0;
  WeightSet weights_;
  std::unique_ptr<ExpertStore> experts_;
  Network network_;
  std::vector<Sampler> samplers_;
  std::optional<platform::Memory> scratch_;
  std::shared_ptr<PagePool> pages_;

  std::thread loader_;
  std::atomic<bool> abandoned_{false};
  std::atomic<bool> loaded_{false};
  std::atomic<uint64_t> bytes_read_{0};
  std::atomic<uint64_t> steps_{0};
};

}  // namespace moe
