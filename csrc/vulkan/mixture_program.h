// A mixture on a device: its router, its shared Expert, and the Experts that the device holds.
//
// The device sorts the tokens into tiles, each some tokens of one Expert, so that one dispatch for
// each matrix runs all Experts. Unless it holds every Expert of the layer, the host hears its
// choices and sums the other Experts meanwhile. Those with many tokens are streamed here instead.
#pragma once

#include "layers/feed_forwards/mixture.h"
#include "vulkan/expert_tier.h"
#include "vulkan/feed.h"
#include "vulkan/program.h"

namespace moe::vulkan {

class MixtureProgram final : public BlockProgram {
 public:
  struct Options {
    size_t stage;
    const SlotLayout* slot;  // null if all routed Experts stay on the CPU
    const ExpertTier* tier;  // null if none is cached here
    int sizes;
    int streamed_tokens;
  };

  static bool can_run(const Mixture& mixture) {
    return mixture.layer().count <= static_cast<int>(kMostExperts);
  }

  MixtureProgram(Layout layout, const Areas& areas, const Sublayer& sublayer,
                 const Options& options);

  void allocate(DeviceContext& context, StatePools& /*state*/) override { context_ = &context; }
  void install() noexcept override;
  void record(const Run& run) override;

 private:
  struct Routed {
    Encoding gate, up, down;
    Area table, counts, order, tiles, outputs;
    Hidden hidden;
    // A load is a table, and then Experts.
    Area loads;
    int load_experts;
  };
  struct Shared {
    FeedForwardStages stages;
    DeviceLinear gate;
    Area gates, outputs;
  };
  // What the host hears, and where it answers.
  struct Exchange {
    const Choice* choices;
    Rows input;
    Rows streams;  // only for looking ahead
    Rows sums;
  };

  void add_routed(Layout& layout);
  Word top_k() const { return router_.top_k; }
  size_t table_bytes() const { return router_.experts * sizeof(Address); }
  MatmulKernel matmul_kernel_for(Word rows) const;

  void route(const Run& run) const;
  // Returns how many Experts the table has.
  int send_table(const Run& run) const;
  void sort(const Run& run, Address table) const;
  // For up to that many sorted pairs, of up to that many Experts.
  void run_experts(const Run& run, Word pairs, Word experts, bool with_shared) const;
  void combine(const Run& run, bool with_host) const;

  void adopt(const Run& run, const Choice* choices) const;
  void answer(const Run& run, const Exchange& exchange, Mixture::Takes takes) const;
  void stream(const Run& run, const Exchange& exchange) const;

  const Areas& areas_;
  Mixture& mixture_;
  const Router::Spec& router_;
  Options options_;
  int size_;
  DeviceLinear linear_;
  const Blob* choice_bias_;
  const Blob* expert_scales_;
  DeviceNorm router_norm_;  // if the router has an input of its own
  Values router_input_;
  Area logits_, given_, pairs_, host_sums_;
  std::optional<Routed> routed_;
  std::optional<Shared> shared_;
  const DeviceContext* context_ = nullptr;
};

}  // namespace moe::vulkan
