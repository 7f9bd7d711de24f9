#include "layers/mixers/latent_attention.h"

namespace moe {

LatentAttention::LatentAttention(const moe_latent_attention& description, const Parts& parts)
    : limits_(parts.limits),
      origin_(parts.origin),
      heads_(checked_count(description.key_maps_count, "attention's heads")),
      latent_size_(whole_groups(description.latent_size, "the size of a latent")),
      key_size_(whole_groups(description.key_size, "the size of a latent's key")),
      value_size_(whole_groups(description.value_size, "the size of a latent's value")),
      scale_(description.scale),
      rope_(parts.ropes.add(description.rope, kernels::kLargestHead - latent_size_)),
      row_size_(latent_size_ + rope_.width()),
      query_size_(key_size_ + rope_.width()),
      key_maps_(parts.weights, listed(description.key_maps, heads_),
                {latent_size_, key_size_, row_size_, query_size_}),
      value_maps_(parts.weights, listed(description.value_maps, description.value_maps_count),
                  {value_size_, latent_size_, value_size_, row_size_}),
      cache_(parts, row_size_),
      attention_(parts, {heads_, 1, row_size_, 0, latent_size_, row_size_, row_size_}, nullptr) {
  require(description.value_maps_count == heads_ && description.rope.start == 0,
          "latent attention needs two maps for each head, and a rope that starts at 0");
  WeightSet& weights = parts.weights;
  const int hidden = limits_.hidden_size;
  if (description.bottleneck != nullptr) bottleneck_.emplace(*description.bottleneck, parts);
  query_ = weights.add_linear(description.query, heads_ * query_size_,
                              bottleneck_ ? bottleneck_->size() : hidden);
  latent_ = weights.add_linear(description.latent, row_size_, hidden);
  output_ = weights.add_linear(description.output, hidden, heads_ * value_size_);
  latent_norm_ = weights.add_norm(description.latent_norm, latent_size_);
}

// The part of each query that the rope turns goes past the key maps.
Move LatentAttention::rope_move() const {
  return {{&queries_.floats, key_size_, query_size_},
          {&absorbed_.floats, latent_size_, row_size_},
          heads_,
          rope_.width()};
}

std::optional<AttentionSpec> LatentAttention::as_attention() const {
  const auto store = [this](const Place& place, const float* row, const float* /*values*/) {
    cache_.store(*place.sequence, place.position, row, row_size_);
  };
  return AttentionSpec{
      .kv = cache_.format(),
      .is_latent = true,
      .page_offset = cache_.page_offset(),
      .page_bytes = cache_.row_bytes() * kernels::kPageTokens,
      .heads = heads_,
      .key_size = row_size_,
      .value_size = latent_size_,
      .query_stride = row_size_,
      .scale = scale_,
      .rope = rope_,
      .rope_start = latent_size_,
      .key_norm = latent_norm_,
      .moves = {rope_move()},
      .queries = absorbed_.floats,
      .keys = latents_,
      .mixed = absorbed_.floats,
      .store = store,
  };
}

void LatentAttention::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  if (bottleneck_) bottleneck_->take_scratch(arena);
  latents_ = Rows(arena, tokens, row_size_);
  queries_ = Activations(arena, tokens, heads_ * query_size_);
  absorbed_ = Activations(arena, tokens, heads_ * row_size_);
  mixed_ = Activations(arena, tokens, heads_ * value_size_);
  attention_.take_scratch(arena);
}

bool LatentAttention::wants_quantized_input() const {
  return moe::wants_quantized_input({latent_, query_}) ||
         (bottleneck_ && bottleneck_->wants_quantized_input());
}

void LatentAttention::store(const Compute& compute, const Place& place, int row) const {
  normalise(compute, latent_norm_, latents_[row], latent_size_);
  rope_.rotate(row, latents_[row] + latent_size_);
  cache_.store(*place.sequence, place.position, latents_[row], row_size_);
}

void LatentAttention::turn_queries(int row) const {
  rope_move().apply(row);
  for (int head = 0; head < heads_; ++head) {
    rope_.rotate(row, absorbed_.floats[row] + head * row_size_ + latent_size_);
  }
  multiply(absorbed_.floats[row], heads_ * row_size_, scale_);
}

void LatentAttention::remember(const Compute& compute, const Batch& batch,
                               const Activations& input) {
  project(compute, input, {0, batch.rows()}, {{latent_, latents_}});
  compute.pool.for_rows(batch.rows(), [&](int row) { store(compute, batch.places[row], row); });
}

void LatentAttention::enter(Projector& projector, const Activations& input) const {
  projector.project(input, {{latent_, latents_}});
  projector.project(bottleneck_ ? bottleneck_->run(projector, input) : input,
                    {{query_, queries_.floats}});
  projector.project(key_maps_, queries_, absorbed_.floats);
}

void LatentAttention::mix(const Compute& compute, const Batch& batch) const {
  const int rows = batch.rows();
  compute.pool.for_rows(rows, [&](int row) {
    store(compute, batch.places[row], row);
    turn_queries(row);
  });
  const auto length = [&](int row) { return batch.places[row].position + 1 - origin_; };
  const auto at = [&](int row, int index) -> const uint8_t* {
    return cache_.row(*batch.places[row].sequence, origin_ + index);
  };
  attention_.attend(compute, rows, absorbed_.floats, {length, at}, absorbed_.floats);
}

void LatentAttention::leave(Projector& projector, const Rows& output) const {
  projector.project(value_maps_, absorbed_, mixed_.floats);
  projector.ready(output_, mixed_);
  projector.project(mixed_, {{output_, output}});
}

}  // namespace moe
