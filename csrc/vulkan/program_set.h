// The programs for one device's share of a model, which the network calls as one Offload. It is
// made without a device, and can tell what it needs.
#pragma once

#include <array>

#include "layers/network/network.h"
#include "vulkan/expert_tier.h"
#include "vulkan/kv_mirror.h"
#include "vulkan/stage_program.h"

namespace moe::vulkan {

class ProgramSet final : Offload {
 public:
  // Without a tier, the programs can only be measured.
  ProgramSet(Network& network, const ExpertCatalog& catalog, const moe_device_share& share,
             int share_number, ExpertTier* tier);

  Requirements& requirements() { return requirements_; }
  // Figures that are not summed over the layers describe the last layer.
  moe_device_needs needs() const;
  // Calls `go_on` now and then, which may throw to give up.
  void allocate(DeviceContext& context, StatePools& state, FunctionRef<void()> go_on);
  void install() noexcept;

 private:
  struct Head {
    ConnectionProgram connection;
    DeviceLinear linear;
    Area logits;
  };

  bool run(const Offer& offer) override;
  bool replay(const Offer& offer) override;
  void copy_logits(const Compute& compute, int rows, const Rows& logits) const override;
  bool run_head(const Compute& compute, const Rows& input, int rows, const Rows& logits) override;

  void add_stage(size_t index);
  std::unique_ptr<BlockProgram> make_block(const Layout& layout, const Sublayer& sublayer,
                                           size_t stage);
  std::unique_ptr<BlockProgram> make_mix(MixerAreas& areas, const Mixer& mixer);
  std::unique_ptr<BlockProgram> make_mixture(const Layout& layout, const Sublayer& sublayer,
                                             size_t stage);
  void add_head();

  void record_head(Recorder& recorder, Word rows);
  void for_each_block(const Offer& offer, FunctionRef<void(BlockProgram&)> use) const;
  void decline(const Offer& offer) const;

  Network& network_;
  const ExpertCatalog& catalog_;
  moe_device_share share_;
  int share_number_;
  ExpertTier* tier_;
  Requirements requirements_;
  Layout layout_;
  Areas areas_;
  std::array<KvMirror, 2> mirrors_;  // of the pages, and of the window pages
  std::deque<SlotLayout> slot_layouts_;
  std::map<size_t, StageProgram> stages_;
  std::optional<Head> head_;
  moe_device_needs needs_{};

  DeviceContext* context_ = nullptr;
  std::map<size_t, Pace> paces_;  // by the first stage of an offer
  Pace head_pace_;
  Rows logits_;  // in pinned memory
};

}  // namespace moe::vulkan
