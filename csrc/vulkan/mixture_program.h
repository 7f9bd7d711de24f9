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
  // The batch sizes at which the device runs each part, as for `covers`. 0 leaves it to the CPU.
  struct Sizes {
    int shared;
    int experts;
  };

  // `slot` may be null if no routed Expert is to run, and `tier` if the program is only measured.
  MixtureProgram(Requirements& requirements, Mixture& mixture, const SlotLayout* slot,
                 const ExpertTier* tier, Sizes sizes);

  void record(DeviceContext& context) override;
  void install() noexcept override { mixture_.offload_to(this); }

 private:
  struct Routed {
    const SlotLayout& slot;
    Encoding gate, up, down;
    StagedArea tiles, gather, terms;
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

  MatmulKernel matmul_kernel_for(Word recorded_rows) const;
  Word most_tiles(Word recorded_rows) const;
  void record_product(const Recorder& recorder, const SlotLayout::Part& part,
                      const Encoding& encoding, const Area& input, const Area& output) const;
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
  StagedArea input_;
  StagedArea output_;
  std::optional<Routed> routed_;
  std::optional<Shared> shared_;
  std::vector<Word> first_slots_;  // for each Expert
  DeviceContext* context_ = nullptr;
  CommandBuffers command_buffers_;
};

}  // namespace moe::vulkan
