// The device's part of a mixture: the Experts that it holds, and the shared one.
//
// The host lists tiles, each some tokens of one Expert, so that one dispatch for each matrix runs
// all Experts. The device sums its terms, and one row for each token comes back.
#pragma once

#include "vulkan/expert_tier.h"
#include "vulkan/program.h"

namespace moe::vulkan {

class MixtureProgram final : public Program, MixtureOffload {
 public:
  // Each is 0 to leave that part to the CPU.
  struct Sizes {
    int shared;
    int experts;
  };

  // `slot` is needed only to run Experts, and `tier` only to run at all.
  MixtureProgram(Inventory& inventory, Mixture& mixture, const SlotLayout* slot,
                 const ExpertTier* tier, Sizes sizes);

  void record(Station& station) override;
  void take_over() noexcept override { mixture_.offload_to(this); }

 private:
  struct Routed {
    const SlotLayout& slot;
    Coding gate, up, down;
    Port tiles, gather, terms;
    Hidden hidden;
    Area outputs;
  };
  struct Shared {
    FeedForwardStages stages;
    DeviceLinear gate;
    Area gates, outputs;
  };

  bool takes_expert(int key, int rows) const override;
  bool takes_shared(int rows) const override;
  bool start(const Compute& compute, const Routing& routing, const Rows& input) override;
  bool finish(const Compute& compute, const Routing& routing, const Rows& output) override;

  Multiplier multiplier_for(Word recorded_rows) const;
  Word most_tiles(Word recorded_rows) const;
  void record_product(const Recorder& recorder, const SlotLayout::Part& part, const Coding& coding,
                      const Area& input, const Area& output) const;
  void record_sum(const Recorder& recorder, bool routed, bool shared) const;
  void record_all(const Recorder& recorder) const;
  void put_routes(const Routing& routing);

  Mixture& mixture_;
  const ExpertTier* tier_;
  Sizes sizes_;
  Word most_rows_;
  Word top_k_;
  int width_;
  Layout layout_;
  Port input_;
  Port output_;
  std::optional<Routed> routed_;
  std::optional<Shared> shared_;
  std::vector<Word> first_slots_;  // for each Expert
  Station* station_ = nullptr;
  Script script_;
};

}  // namespace moe::vulkan
