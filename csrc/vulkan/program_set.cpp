#include "vulkan/program_set.h"

namespace moe::vulkan {

ProgramSet::ProgramSet(Network& network, const ExpertCatalog& catalog,
                       const moe_device_share& share, int share_number, ExpertTier* tier)
    : catalog_(catalog),
      share_(share),
      share_number_(share_number),
      tier_(tier),
      requirements_{network.limits()},
      mirrors_{KvMirror(share.pages), KvMirror(share.window_pages)} {
  require(share.first_layer >= 0 && share.layers >= 0 &&
              share.layers <= network.layers() - share.first_layer,
          "a device's share has layers that the model does not");
  require(std::min(share.pages, share.window_pages) >= 0 &&
              std::max(share.pages, share.window_pages) <= MOE_MOST_DEVICE_PAGES,
          "a device's share has too many pages");
  for (int layer = share.first_layer; layer < share.first_layer + share.layers; ++layer) {
    network.for_each_sublayer(layer, [&](Sublayer& sublayer) {
      add_mixer(sublayer);
      add_feed_forward(sublayer);
    });
  }
  add_head(network);
}

bool ProgramSet::can_read(moe_device_part part, FunctionRef<void(Requirements&)> list) {
  Requirements trial{requirements_.limits};
  list(trial);
  const std::string& format = trial.weights.unknown_format();
  if (format.empty()) return true;
  needs_.left_parts |= part;
  needs_.left_format[format.copy(needs_.left_format, sizeof needs_.left_format - 1)] = 0;
  return false;
}

void ProgramSet::add_mixer(Sublayer& sublayer) {
  const auto* mixer = dynamic_cast<const Mixer*>(&sublayer.block());
  if (share_.dense == 0 || mixer == nullptr ||
      !can_read(MOE_PART_PROJECTIONS, [&](Requirements& trial) {
        const MixerProgram program(trial, sublayer, *mixer, 0);
      })) {
    return;
  }
  needs_.parts |= MOE_PART_PROJECTIONS;
  const auto* attention = dynamic_cast<const Attention*>(mixer);
  if (attention != nullptr && AttentionProgram::can_run(*attention, requirements_.limits)) {
    const PagedCache& cache = attention->spec()->cache;
    KvMirror& mirror = mirrors_[cache.shape().window > 0 ? 1 : 0];
    if (mirror.slots() > 0) {
      needs_.parts |= MOE_PART_ATTENTION;
      needs_.page_bytes = cache.page_bytes();
      needs_.window = cache.shape().window;
      programs_.push_back(std::make_unique<AttentionProgram>(requirements_, sublayer, *attention,
                                                             mirror, share_.dense));
      return;
    }
  }
  programs_.push_back(
      std::make_unique<MixerProgram>(requirements_, sublayer, *mixer, share_.dense));
}

void ProgramSet::add_feed_forward(Sublayer& sublayer) {
  if (Mixture* mixture = sublayer.mixture()) return add_mixture(*mixture);
  const auto* block = dynamic_cast<const DenseFeedForward*>(&sublayer.block());
  const auto make = [&](Requirements& requirements) {
    return std::make_unique<FeedForwardProgram>(requirements, sublayer, *block, share_.dense);
  };
  if (share_.dense == 0 || block == nullptr ||
      !can_read(MOE_PART_FEED_FORWARD, [&](Requirements& trial) { make(trial); })) {
    return;
  }
  needs_.parts |= MOE_PART_FEED_FORWARD;
  programs_.push_back(make(requirements_));
}

const SlotLayout* ProgramSet::add_experts(Mixture& mixture) {
  if (share_.experts == 0) return nullptr;
  const ExpertLayer& layer = mixture.layer();
  const std::optional<SlotLayout> layout = SlotLayout::of(catalog_, layer);
  if (!layout || mixture.has_latent()) {
    needs_.left_parts |= MOE_PART_EXPERTS;
    return nullptr;
  }
  const SlotLayout& slot = slot_layouts_.emplace_back(*layout);
  const auto list = [&](Requirements& trial) {
    const MixtureProgram program(trial, mixture, &slot, nullptr, {0, share_.experts});
  };
  if (!can_read(MOE_PART_EXPERTS, list)) return nullptr;
  if (tier_ != nullptr && !tier_->add(share_number_, layer, slot)) return nullptr;
  needs_.parts |= MOE_PART_EXPERTS;
  needs_.slot_bytes = slot.bytes;
  needs_.first_key = layer.first_key;
  needs_.experts = layer.count;
  return &slot;
}

void ProgramSet::add_mixture(Mixture& mixture) {
  const SlotLayout* slot = add_experts(mixture);
  const auto list = [&](Requirements& trial) {
    const MixtureProgram program(trial, mixture, nullptr, nullptr, {share_.dense, 0});
  };
  const bool shared =
      share_.dense != 0 && mixture.shared() && can_read(MOE_PART_FEED_FORWARD, list);
  if (shared) needs_.parts |= MOE_PART_FEED_FORWARD;
  if (slot == nullptr && !shared) return;
  const MixtureProgram::Sizes sizes{shared ? share_.dense : 0,
                                    slot != nullptr ? share_.experts : 0};
  programs_.push_back(std::make_unique<MixtureProgram>(requirements_, mixture, slot, tier_, sizes));
}

void ProgramSet::add_head(Network& network) {
  if (share_.head == 0 || !can_read(MOE_PART_HEAD, [&](Requirements& trial) {
        trial.weights.add(Linear{&network.head()});
      })) {
    return;
  }
  needs_.parts |= MOE_PART_HEAD;
  programs_.push_back(std::make_unique<HeadProgram>(requirements_, network, share_.head));
}

moe_device_needs ProgramSet::needs() const {
  moe_device_needs needs = needs_;
  needs.weight_bytes = requirements_.weights.bytes();
  needs.scratch_bytes = requirements_.scratch_bytes;
  needs.pinned_bytes = requirements_.pinned_bytes;
  return needs;
}

}  // namespace moe::vulkan
