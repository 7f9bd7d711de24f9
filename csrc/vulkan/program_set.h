// Chooses the programs for some layers, and tells what they need. It has no device.
#pragma once

#include <array>

#include "vulkan/attention_program.h"
#include "vulkan/mixture_program.h"

namespace moe::vulkan {

class ProgramSet {
 public:
  // Without a tier, the programs can only be measured.
  ProgramSet(Network& network, const ExpertCatalog& catalog, const moe_device_share& share,
             int share_number, ExpertTier* tier);

  Requirements& requirements() { return requirements_; }
  std::span<KvMirror> mirrors() { return mirrors_; }
  std::span<const std::unique_ptr<Program>> programs() const { return programs_; }
  // Figures that are not summed over the layers describe the last layer.
  moe_device_needs needs() const;

 private:
  // Whether the shaders can read all formats of a part. `list` adds the part's weights to temporary
  // Requirements.
  bool can_read(moe_device_part part, FunctionRef<void(Requirements&)> list);
  // Each of these two passes over a sublayer of any other kind.
  void add_mixer(Sublayer& sublayer);
  void add_feed_forward(Sublayer& sublayer);
  void add_mixture(Mixture& mixture);
  const SlotLayout* add_experts(Mixture& mixture);
  void add_head(Network& network);

  const ExpertCatalog& catalog_;
  moe_device_share share_;
  int share_number_;
  ExpertTier* tier_;
  Requirements requirements_;
  std::array<KvMirror, 2> mirrors_;  // of the pages, and of the window pages
  std::deque<SlotLayout> slot_layouts_;
  std::vector<std::unique_ptr<Program>> programs_;
  moe_device_needs needs_{};
};

}  // namespace moe::vulkan
