// A tiny model, as the ABI describes one. Any nine seeds in a row have every kind of block, with
// every kind of residual stream and of draft head.
#pragma once

#include <memory>
#include <vector>

#include "tensors.h"

namespace moe::tests {

class Plan {
 public:
  explicit Plan(uint32_t seed, std::span<const Edit> edits = {});

  int vocabulary() const { return vocabulary_; }
  bool has_draft_head() const {
    return options.network.draft_head.mtp_head != nullptr ||
           options.network.draft_head.block_head != nullptr ||
           options.network.draft_head.eagle_head != nullptr;
  }

  moe_model_options options{};
  std::vector<moe_layer> layers;

 private:
  enum Streams { kOne, kSinkhorn, kGated, kStreamKinds };
  enum BlockKind {
    kAttention,
    kLatent,
    kCompressed,
    kDeltaNet,
    kMamba,
    kDense,
    kMixture,
    kBlockKinds
  };
  // What a draft head's mixer may not have.
  enum class Owner { kModel, kMtpHead, kBlockHead, kEagleHead };

  template <class Item>
  Item* keep(const Item& item) {
    return static_cast<Item*>(kept_.emplace_back(std::make_shared<Item>(item)).get());
  }
  // A list that is never null, even if `count` is not positive.
  template <class Make>
  auto* list(int count, const Make& make) {
    std::vector<decltype(make())> items{make()};
    for (int index = 1; index < count; ++index) items.push_back(make());
    return keep(items)->data();
  }
  template <class Item>
  const Item* maybe(const Item& item) {
    return choose_.flag() ? keep(item) : nullptr;
  }
  // Null only by an edit.
  template <class Item>
  const Item* required(const Item& item) {
    return choose_.next() == nullptr ? keep(item) : nullptr;
  }

  moe_tensor any_vector(int length);
  moe_linear linear(int rows, int columns);
  moe_norm norm(int width);
  moe_rope rope(int pairs, int start);
  moe_convolution convolution(int channels);
  moe_integers integers(int count, bool positive);

  moe_compressor compressor(int size, int ratio);
  moe_indexer indexer(int query_input_size, int ratio);
  moe_bottleneck bottleneck();
  moe_attention attention(Owner owner);
  moe_latent_attention latent_attention();
  moe_compressed_attention compressed_attention(Owner owner);
  moe_delta_net delta_net();
  moe_mamba2 mamba2();

  moe_activation activation();
  moe_feed_forward feed_forward(int width, int size, const moe_activation& activation);
  moe_mixture mixture();
  moe_ngram_embedding ngrams();
  moe_input input(bool for_head);
  moe_block block(uint32_t usual_kind, Owner owner);
  moe_sublayer sublayer(uint32_t kind, Owner owner);
  moe_layer layer(uint32_t mixer, uint32_t feed_forward, Owner owner, bool has_ngrams = false);
  moe_mtp_head mtp_head();
  const moe_draft_output* draft_output(int size);
  moe_block_head block_head();
  moe_eagle_head eagle_head();

  Choices choose_;
  Tensors tensors_;
  std::vector<std::shared_ptr<void>> kept_;
  int stream_kind_;
  int streams_;
  int hidden_;
  int vocabulary_;
};

}  // namespace moe::tests
