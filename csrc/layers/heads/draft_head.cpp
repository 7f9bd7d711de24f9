#include "layers/heads/draft_head.h"

#include "layers/heads/block_head.h"
#include "layers/heads/eagle_head.h"
#include "layers/heads/mtp_head.h"

namespace moe {

const moe_block& DraftHead::add_layer(const moe_layer& layer, const Parts& parts) {
  const auto stages = listed(layer.sublayers, layer.sublayers_count);
  const moe_sublayer* mixer = stages.front().sublayer;
  const auto can_draft = [](const moe_block& block) {
    const moe_compressed_attention* compressed = block.compressed_attention;
    return block.attention != nullptr || block.latent_attention != nullptr ||
           (compressed != nullptr && compressed->compressor == nullptr);
  };
  if (stages.size() != 2 || is_present(layer.gain) || mixer == nullptr ||
      stages.back().sublayer == nullptr || !can_draft(mixer->block)) {
    throw Error(MOE_UNSUPPORTED,
                "a draft head's layers must have attention that is not compressed, "
                "then a feed-forward, and no n-grams");
  }
  for (const moe_stage& stage : stages) sublayers_.emplace_back(*stage.sublayer, parts);
  return mixer->block;
}

void DraftHead::take_shared_scratch(SharedArena& arena) {
  arena.lend_to(*this);
  arena.lend_to(*head_connection_);
  for (const Sublayer& sublayer : sublayers_) sublayer.take_scratch(arena);
}

void DraftHead::replay(const Compute& compute, const Batch& batch) const {
  for (const Sublayer& sublayer : sublayers_) sublayer.block().replay(compute, batch);
}

std::unique_ptr<DraftHead> make_draft_head(const moe_draft_head& description, const Parts& parts,
                                           const Borrowed& borrowed) {
  if (description.mtp_head == nullptr && description.block_head == nullptr &&
      description.eagle_head == nullptr) {
    return nullptr;
  }
  whole_groups(parts.limits.hidden_size, "the hidden size under a draft head", 1 << 16);
  if (description.mtp_head != nullptr) {
    return std::make_unique<MtpHead>(*description.mtp_head, parts, borrowed);
  }
  if (description.eagle_head != nullptr) {
    return std::make_unique<EagleHead>(*description.eagle_head, parts, borrowed);
  }
  return std::make_unique<BlockHead>(*description.block_head, parts, borrowed);
}

}  // namespace moe
