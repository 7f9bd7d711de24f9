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
  options.network = {tensors_.matrix(vocabulary_, hidden_),
                     choose_.real(1.5F),
                     streams_,
                     input(true),
                     tensors_.matrix(vocabulary_, hidden_),
                     choose_.real(0.25F),
                     {},
                     choose_.real(seed % 2 == 0 ? 0 : 30)};
  for (int index = 0, count = choose_.count(2, 4); index < count; ++index) {
    const bool dense = index == 0 && seed % 2 == 1;
    const bool has_ngrams = choose_.kind(seed % 3 == 2 && index == 1, 2) == 1;
    layers.push_back(
        layer((seed + index) % kDense, dense ? kDense : kMixture, Owner::kModel, has_ngrams));
  }
  const int head = choose_.kind(seed % 18 == 3 ? 3 : seed / 3 % 3, 4);
  if (head == 1) options.network.draft_head.mtp_head = keep(mtp_head());
  if (head == 2) options.network.draft_head.block_head = keep(block_head());
  if (head == 3) options.network.draft_head.eagle_head = keep(eagle_head());
}

moe_tensor Plan::any_vector(int length) {
  return choose_.flag() ? tensors_.vector(length) : moe_tensor{};
}

moe_linear Plan::linear(int rows, int columns) {
  return {tensors_.matrix(rows, columns),
          choose_.random() % 4 == 0 ? tensors_.vector(rows) : moe_tensor{}};
}

moe_norm Plan::norm(int width) {
  return {tensors_.vector(width), choose_.real(1e-6F), choose_.real(0.5F), choose_.real(0.9F)};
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
  return {tensors_.vector(times(channels, taps)), taps, choose_.one_of({1, 3}),
          any_vector(channels)};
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

moe_activation Plan::activation() {
  moe_activation activation{choose_.real(7), choose_.real(1.7F), choose_.real(1), {}};
  choose_.word(activation.function, {"silu", "gelu_tanh", "relu2"});
  return activation;
}

moe_feed_forward Plan::feed_forward(int width, int size, const moe_activation& activation) {
  enum { kAlternating, kUngated };
  const uint32_t form = choose_.random() % 5;
  return {
      form == kUngated ? moe_linear{} : linear(times(width, form == kAlternating ? 2 : 1), size),
      form == kAlternating ? moe_linear{} : linear(width, size), linear(size, width), width,
      activation};
}

moe_mixture Plan::mixture() {
  const int experts = choose_.count(6, 40);
  const int width = choose_.one_of({32, 48, 64});
  const int top_k = choose_.one_of({2, 3});
  const moe_activation common = activation();
  const int latent_size = choose_.number(24);
  const moe_expert_latent* latent = maybe(
      moe_expert_latent{linear(latent_size, hidden_), linear(hidden_, latent_size), latent_size});
  moe_mixture mixture{
      linear(experts, hidden_),
      list(experts,
           [&] { return feed_forward(width, latent != nullptr ? latent_size : hidden_, common); }),
      experts,
      top_k,
      {},
      choose_.below(2),
      choose_.real(1.25F),
      any_vector(experts),
      choose_.below(4) == 0 ? keep(integers(times(vocabulary_, top_k), false)) : nullptr,
      maybe(feed_forward(choose_.number(32), hidden_, common)),
      maybe(linear(1, hidden_)),
      maybe(moe_expert_groups{choose_.number(3), choose_.number(2), choose_.one_of({1, 2})}),
      any_vector(experts),
      choose_.kind(stream_kind_ == kOne, 2) == 1 ? maybe(norm(hidden_)) : nullptr,
      latent};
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
  if (kind == kMamba) block.mamba2 = required(mamba2());
  if (kind == kMixture) block.mixture = required(mixture());
  if (kind == kDense) {
    const int width = choose_.one_of({40, 256});
    block.feed_forward = required(feed_forward(width, hidden_, activation()));
  }
  return block;
}

moe_sublayer Plan::sublayer(uint32_t kind, Owner owner) {
  return {input(false), block(kind, owner), maybe(norm(hidden_)), choose_.real(0.5F)};
}

moe_layer Plan::layer(uint32_t mixer, uint32_t feed_forward, Owner owner, bool has_ngrams) {
  const bool is_free = owner == Owner::kModel;
  std::vector<moe_stage> stages;
  if (has_ngrams) stages.push_back({nullptr, nullptr, keep(ngrams())});
  stages.push_back({required(sublayer(mixer, owner)), nullptr, nullptr});
  if (choose_.kind(is_free && stream_kind_ == kOne && mixer % 2 == 0, 2) == 1) {
    const std::vector both{sublayer(kDense, owner), sublayer(feed_forward, owner)};
    const moe_parallel parallel{keep(both)->data(), choose_.count(2, 2), maybe(norm(hidden_))};
    stages.push_back({nullptr, required(parallel), nullptr});
  } else {
    stages.push_back({required(sublayer(feed_forward, owner)), nullptr, nullptr});
  }
  const auto count = static_cast<int>(stages.size());
  return {keep(stages)->data(), choose_.count(count, count),
          choose_.kind(is_free && mixer == kAttention, 2) == 1 ? tensors_.vector(1) : moe_tensor{}};
}

moe_mtp_head Plan::mtp_head() {
  constexpr const char* kNorms[] = {"shared", "joint", "separate"};
  const int stream_norm = choose_.below(3);
  const bool apart = choose_.flag();
  const uint32_t plain = stream_kind_ == kOne ? kLatent : kAttention;
  const uint32_t mixer = stream_kind_ == kSinkhorn ? uint32_t{kCompressed} : plain;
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

const moe_draft_output* Plan::draft_output(int size) {
  return keep(moe_draft_output{tensors_.matrix(size, hidden_), size, required(integers(size, true)),
                               choose_.kind(1, 2)});
}

moe_eagle_head Plan::eagle_head() {
  const int taps = choose_.count(3, 9);
  const int norms = choose_.count(choose_.one_of({1, 3}), 9);
  return {list(taps,
               [&] {
                 return choose_.one_of({-1, 0, 1});
               }),
          taps,
          list(norms, [&] { return norm(times(hidden_, norms == 1 ? taps : 1)); }),
          norms,
          linear(hidden_, times(taps, hidden_)),
          norm(hidden_),
          layer(kAttention, kDense, Owner::kEagleHead),
          input(true),
          choose_.below(2),
          choose_.below(2),
          tensors_.matrix(vocabulary_, hidden_),
          draft_output(choose_.count(40))};
}

moe_block_head Plan::block_head() {
  const int taps = choose_.count(2, 9);
  const int count = choose_.count(2, 3);
  const int rank = choose_.number(32);
  const uint32_t mixer = stream_kind_ == kSinkhorn ? kCompressed : kAttention;
  const bool is_cut = choose_.kind(stream_kind_ == kGated, 2) == 1;
  const int outputs = is_cut ? choose_.count(40) : vocabulary_;
  const moe_markov markov{tensors_.matrix(vocabulary_, rank), tensors_.matrix(outputs, rank), rank,
                          maybe(linear(1, plus(hidden_, rank))), choose_.below(2)};
  const int convolutions = choose_.count(stream_kind_ == kOne ? 2 * count : 0, 8);
  const auto convolution = [&] {
    const int width = choose_.one_of({2, 3});
    return moe_block_convolution{tensors_.vector(times(times(2, width), hidden_)),
                                 linear(times(times(2, width), hidden_ / 8), hidden_), width,
                                 choose_.number(8)};
  };
  const int codes = choose_.number(20);
  const moe_selector selector{tensors_.matrix(vocabulary_, codes),
                              tensors_.matrix(vocabulary_, codes), linear(codes, hidden_), codes,
                              choose_.number(16)};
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
          30,
          list(convolutions, convolution),
          convolutions,
          choose_.kind(stream_kind_ == kOne, 2) == 1 ? keep(selector) : nullptr,
          {},
          is_cut ? draft_output(outputs) : nullptr};
}

}  // namespace moe::tests
