// Choices are made in statements and braced lists only: the order of a call's arguments differs
// between compilers.
#include "plan.h"

namespace moe::tests {

Plan::Plan(uint32_t seed, std::span<const Edit> edits)
    : choose_(seed, kSettings, edits),
      tensors_({seed, kTensors, edits}),
      stream_kind_(choose_.kind(seed, kStreamKinds)),
      streams_(stream_kind_ == kOne ? choose_.number(1) : choose_.one_of({2, 3})),
      hidden_(seed % 9 == 0 ? choose_.number(40) : choose_.one_of({32, 64})),
      vocabulary_(choose_.one_of({64, 75})) {
  constexpr const char* kTypes[] = {"f16", "bf16", "f32", "q8"};
  options.files = keep(weight_file());
  options.file_count = choose_.count(1, 1);
  options.kv_dtype = choose_.next() == nullptr ? kTypes[choose_.below(4)] : nullptr;
  options.network = {
      tensors_.matrix(vocabulary_, hidden_), choose_.real(1.5F),  streams_, input(true),
      tensors_.matrix(vocabulary_, hidden_), choose_.real(0.25F), {}};
  for (int index = 0, count = choose_.count(2, 4); index < count; ++index) {
    const bool dense = index == 0 && seed % 2 == 1;
    layers.push_back(layer((seed + index) % kDense, dense ? kDense : kMixture, Owner::kModel));
    if (choose_.kind(seed % 3 == 2 && index == 1, 2) == 1) layers.back().ngrams = keep(ngrams());
  }
  const int head = choose_.kind(seed / 3, 3);
  if (head == 1) options.network.draft_head.mtp_head = keep(mtp_head());
  if (head == 2) options.network.draft_head.block_head = keep(block_head());
}

moe_tensor Plan::any_vector(int length) {
  return choose_.flag() ? tensors_.vector(length) : moe_tensor{};
}

moe_linear Plan::linear(int rows, int columns) {
  return {tensors_.matrix(rows, columns),
          choose_.random() % 4 == 0 ? tensors_.vector(rows) : moe_tensor{}};
}

moe_norm Plan::norm(int width) {
  return {tensors_.vector(width), choose_.real(1e-6F), choose_.real(0.5F)};
}

moe_rope Plan::rope(int pairs, int start) {
  float frequency = choose_.real(1);
  moe_rope rope{list(pairs, [&] { return frequency *= 0.7F; }),
                pairs,
                {},
                any_vector(pairs),
                choose_.real(1),
                choose_.number(start)};
  choose_.word(rope.pairing, {"half", "adjacent"});
  return rope;
}

moe_convolution Plan::convolution(int channels) {
  const int taps = choose_.one_of({2, 4});
  return {tensors_.vector(times(channels, taps)), taps, choose_.one_of({1, 3})};
}

moe_integers Plan::integers(int count, bool positive) {
  if (choose_.flag()) {
    return {positive ? tensors_.positive_integers(count) : tensors_.zeros_and_ones(count), {}, 0};
  }
  count = choose_.count(count);
  int64_t* values = list(count, [&] { return int64_t{choose_.random() % 2 + (positive ? 1 : 0)}; });
  values[0] = choose_.number(int64_t{1});
  return {{}, values, count};
}

moe_activation Plan::activation() { return {choose_.real(7), choose_.real(1.7F), choose_.real(1)}; }

moe_feed_forward Plan::feed_forward(int width, const moe_activation& activation) {
  const bool alternating = choose_.random() % 4 == 0;
  return {linear(times(width, alternating ? 2 : 1), hidden_),
          alternating ? moe_linear{} : linear(width, hidden_), linear(hidden_, width), width,
          activation};
}

moe_mixture Plan::mixture() {
  const int experts = choose_.count(5, 40);
  const int width = choose_.one_of({32, 48, 64});
  const int top_k = choose_.one_of({2, 3});
  const moe_activation common = activation();
  moe_mixture mixture{
      linear(experts, hidden_),
      list(experts, [&] { return feed_forward(width, common); }),
      experts,
      top_k,
      {},
      choose_.below(2),
      choose_.real(1.25F),
      any_vector(experts),
      choose_.below(4) == 0 ? keep(integers(times(vocabulary_, top_k), false)) : nullptr,
      maybe(feed_forward(choose_.number(32), common)),
      maybe(linear(1, hidden_))};
  choose_.word(mixture.scoring, {"softmax", "sigmoid", "sqrt_softplus"});
  return mixture;
}

moe_ngram_embedding Plan::ngrams() {
  const int shards = choose_.count(2, 9);
  const int shard_rows = choose_.number(5);
  const int row_size = choose_.one_of({16, 32});
  const int longest = choose_.one_of({2, 3});
  const int per_length = choose_.number(2);
  const int heads = times(plus(longest, -1), per_length);
  const int width = times(streams_, hidden_);
  return {list(shards, [&] { return tensors_.table(shard_rows, row_size); }),
          shards,
          row_size,
          longest,
          per_length,
          integers(longest, true),
          integers(heads, true),
          integers(heads, false),
          choose_.number(3),
          linear(width, times(heads, row_size)),
          linear(hidden_, times(heads, row_size)),
          norm(width),
          norm(width),
          norm(width),
          convolution(width)};
}

moe_input Plan::input(bool for_head) {
  const int kind = choose_.kind(stream_kind_, kStreamKinds);
  const int width = times(streams_, hidden_);
  moe_input input{};
  if (kind == kOne) {
    input.norm = required(norm(hidden_));
  } else if (kind == kSinkhorn) {
    const int shares = for_head ? streams_ : times(plus(streams_, 2), streams_);
    input.sinkhorn_streams =
        required(moe_sinkhorn_streams{tensors_.matrix(shares, width), tensors_.vector(shares),
                                      tensors_.negative_vector(for_head ? 1 : 3),
                                      choose_.real(1e-6F), choose_.number(3), norm(hidden_)});
  } else {
    const int rank = choose_.one_of({8, 32});
    input.gated_streams = required(moe_gated_streams{
        norm(width), linear(rank, width), linear(width, rank), rank,
        for_head ? maybe(linear(streams_, width)) : required(linear(streams_, width))});
  }
  return input;
}

moe_block Plan::block(uint32_t usual_kind, Owner owner) {
  const int kind = choose_.kind(usual_kind, kBlockKinds);
  moe_block block{};
  if (kind == kAttention) block.attention = required(attention(owner));
  if (kind == kLatent) block.latent_attention = required(latent_attention());
  if (kind == kCompressed) block.compressed_attention = required(compressed_attention(owner));
  if (kind == kDeltaNet) block.delta_net = required(delta_net());
  if (kind == kMixture) block.mixture = required(mixture());
  if (kind == kDense) {
    const int width = choose_.one_of({40, 256});
    block.feed_forward = required(feed_forward(width, activation()));
  }
  return block;
}

moe_layer Plan::layer(uint32_t mixer, uint32_t feed_forward, Owner owner) {
  return {input(false),       block(mixer, owner),
          input(false),       block(feed_forward, owner),
          choose_.real(0.5F), nullptr};
}

moe_mtp_head Plan::mtp_head() {
  constexpr const char* kNorms[] = {"shared", "joint", "separate"};
  const int stream_norm = choose_.below(3);
  const bool apart = choose_.kind(streams_ == 1 ? choose_.random() : 1, 2) == 1;
  const uint32_t mixer = stream_kind_ == kSinkhorn ? kCompressed : kAttention;
  moe_mtp_head head{norm(hidden_),
                    norm(times(hidden_, stream_norm == 0 ? 1 : streams_)),
                    tensors_.matrix(hidden_, times(hidden_, apart ? 1 : 2)),
                    apart ? tensors_.matrix(hidden_, hidden_) : moe_tensor{},
                    layer(mixer, kMixture, Owner::kMtpHead),
                    input(true),
                    choose_.kind(streams_ == 1 ? choose_.random() : 0, 2),
                    {}};
  choose_.word(head.stream_norm, {kNorms[stream_norm]});
  return head;
}

moe_block_head Plan::block_head() {
  const int taps = choose_.count(2, 9);
  const int count = choose_.count(2, 3);
  const int rank = choose_.number(32);
  const uint32_t mixer = stream_kind_ == kSinkhorn ? kCompressed : kAttention;
  const moe_markov markov{tensors_.matrix(vocabulary_, rank), tensors_.matrix(vocabulary_, rank),
                          rank, maybe(linear(1, plus(hidden_, rank)))};
  return {list(taps,
               [&] {
                 return choose_.one_of({0, 1});
               }),
          taps,
          linear(hidden_, times(taps, hidden_)),
          norm(hidden_),
          list(count, [&] { return layer(mixer, kDense, Owner::kBlockHead); }),
          count,
          list(count, [&] { return choose_.below(2); }),
          choose_.count(count, count),
          input(true),
          choose_.one_of({4, 7}),
          choose_.number(1),
          choose_.below(2),
          choose_.kind(stream_kind_ != kOne, 2) == 1 ? keep(markov) : nullptr,
          0,
          0.5F,
          30};
}

}  // namespace moe::tests
