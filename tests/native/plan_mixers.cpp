// The mixers of a generated plan.
#include "plan.h"

namespace moe::tests {

moe_compressor Plan::compressor(int size, int ratio) {
  const int overlap = choose_.below(2);
  const int width = times(size, 1 + overlap);
  return {linear(width, hidden_),
          size,
          ratio,
          norm(size),
          rope(choose_.count(4), 8),
          maybe(linear(width, hidden_)),
          any_vector(times(ratio, width)),
          overlap};
}

moe_indexer Plan::indexer(int query_input_size, int ratio) {
  const int heads = choose_.one_of({1, 3});
  const int size = choose_.number(32);
  return {linear(times(heads, size), query_input_size),
          heads,
          compressor(size, choose_.number(ratio)),
          choose_.one_of({2, 5}),
          maybe(norm(size)),
          maybe(linear(heads, hidden_))};
}

moe_bottleneck Plan::bottleneck() {
  const int size = choose_.one_of({24, 32});
  return {linear(size, hidden_), norm(size), size};
}

moe_attention Plan::attention(Owner owner) {
  enum { kFull, kWindow, kSparse };
  const int reach = choose_.kind(choose_.random() % (owner >= Owner::kBlockHead ? 2 : 3), 3);
  const int inputs = times(hidden_, owner == Owner::kEagleHead ? 2 : 1);
  const int kv_heads = choose_.one_of({1, 2});
  const int heads = choose_.number(times(kv_heads, 2));
  const bool plain = reach != kSparse && choose_.flag();
  const int size = choose_.number(plain ? 20 : 32);
  const int gated = choose_.kind(plain ? 0 : choose_.random(), 2);
  const int spanning = choose_.kind(plain, 2);
  return {linear(times(times(heads, size), 1 + gated), inputs),
          linear(times(kv_heads, size), inputs),
          linear(times(kv_heads, size), inputs),
          linear(hidden_, times(heads, size)),
          heads,
          kv_heads,
          size,
          choose_.real(0.05F),
          rope(choose_.count(8), 2),
          choose_.number(reach == kWindow ? 40 : 0),
          any_vector(heads),
          maybe(norm(times(size, spanning == 1 ? heads : 1))),
          maybe(norm(times(size, spanning == 1 ? kv_heads : 1))),
          spanning,
          gated,
          reach == kSparse ? keep(indexer(hidden_, 4)) : nullptr,
          plain ? nullptr : maybe(choose_.real(1e-6F))};
}

moe_latent_attention Plan::latent_attention() {
  const int heads = choose_.count(2, 40);
  const int latent = choose_.one_of({32, 64});
  const int key = choose_.number(32);
  const int value = choose_.number(32);
  const int pairs = choose_.count(16);
  const moe_bottleneck* narrow = maybe(bottleneck());
  return {
      linear(times(heads, plus(key, times(pairs, 2))), narrow != nullptr ? narrow->size : hidden_),
      linear(plus(latent, times(pairs, 2)), hidden_),
      norm(latent),
      list(heads, [&] { return tensors_.matrix(latent, key); }),
      heads,
      list(heads, [&] { return tensors_.matrix(value, latent); }),
      choose_.count(heads, heads),
      linear(hidden_, times(heads, value)),
      latent,
      key,
      value,
      choose_.real(0.01F),
      rope(pairs, 0),
      narrow};
}

moe_compressed_attention Plan::compressed_attention(Owner owner) {
  enum { kWindowOnly, kCompressor, kIndexer };
  const int reach = choose_.kind(owner == Owner::kModel ? 1 + choose_.random() % 2 : 0, 3);
  const int groups = choose_.count(2, 40);
  const int heads = choose_.number(times(groups, 2));
  const int size = choose_.number(32);
  const int group_size = choose_.number(32);
  const int ratio = choose_.one_of({4, 7, 48});
  const int group_inputs = times(groups > 0 ? heads / groups : 0, size);
  const moe_bottleneck narrow = bottleneck();
  return {narrow,
          linear(times(heads, size), narrow.size),
          linear(size, hidden_),
          norm(size),
          list(groups, [&] { return tensors_.matrix(group_size, group_inputs); }),
          groups,
          group_size,
          linear(hidden_, times(groups, group_size)),
          heads,
          size,
          choose_.real(0.1F),
          rope(choose_.count(4), 24),
          choose_.one_of({8, 40}),
          any_vector(heads),
          reach != kWindowOnly ? required(compressor(choose_.number(size), ratio)) : nullptr,
          reach == kIndexer ? keep(indexer(narrow.size, ratio)) : nullptr};
}

moe_delta_net Plan::delta_net() {
  const int key_heads = choose_.one_of({1, 2});
  const int value_heads = choose_.number(2);
  const int key_size = choose_.number(32);
  const int value_size = choose_.one_of({32, 64});
  const int values = times(value_heads, value_size);
  const int channels = plus(times(times(key_heads, key_size), 2), values);
  const int grouped = choose_.below(2);
  moe_delta_net net{linear(plus(channels, times(values, grouped)), hidden_),
                    convolution(channels),
                    linear(times(value_heads, 1 + grouped), hidden_),
                    tensors_.vector(value_heads),
                    tensors_.negative_vector(value_heads),
                    grouped == 1 ? moe_linear{} : linear(value_heads, hidden_),
                    norm(value_size),
                    grouped == 1 ? moe_linear{} : linear(values, hidden_),
                    linear(hidden_, values),
                    key_heads,
                    value_heads,
                    key_size,
                    value_size,
                    {},
                    choose_.below(2),
                    choose_.below(2)};
  choose_.word(net.gate_activation, {"silu", "sigmoid"});
  return net;
}

moe_mamba2 Plan::mamba2() {
  const int groups = choose_.one_of({1, 2});
  const int heads = choose_.number(times(groups, 4));
  const int head_size = choose_.one_of({8, 24});
  const int state_size = choose_.number(16);
  const int width = times(heads, head_size);
  const int channels = plus(width, times(times(groups, state_size), 2));
  return {linear(channels, hidden_),
          convolution(channels),
          linear(heads, hidden_),
          tensors_.vector(heads),
          tensors_.negative_vector(heads),
          tensors_.vector(heads),
          linear(width, hidden_),
          norm(width),
          linear(hidden_, width),
          heads,
          head_size,
          groups,
          state_size,
          choose_.real(0.01F),
          choose_.real(5),
          choose_.below(2)};
}

}  // namespace moe::tests
