#include "layers/heads/draft_head.h"

#include "layers/heads/block_head.h"
#include "layers/heads/mtp_head.h"

namespace moe {

void DraftHead::add_layer(const moe_layer& layer, const Parts& parts) {
  const moe_compressed_attention* compressed = layer.mixer.compressed_attention;
  if (layer.ngrams != nullptr || (layer.mixer.attention == nullptr &&
                                  (compressed == nullptr || compressed->compressor != nullptr))) {
    throw Error(MOE_UNSUPPORTED,
                "a draft head's layers must have attention that is not latent "
                "or compressed, and no n-grams");
  }
  sublayers_.emplace_back(layer.mixer_input, layer.mixer, layer.residual_scale, parts);
  sublayers_.emplace_back(layer.feed_forward_input, layer.feed_forward, layer.residual_scale,
                          parts);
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
  if (description.mtp_head == nullptr && description.block_head == nullptr) return nullptr;
  whole_groups(parts.limits.hidden_size, "the hidden size under a draft head", 1 << 16);
  if (description.mtp_head != nullptr) {
    return std::make_unique<MtpHead>(*description.mtp_head, parts, borrowed);
  }
  return std::make_unique<BlockHead>(*description.block_head, parts, borrowed);
}

}  // namespace moe
