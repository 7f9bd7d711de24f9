#include "layers/mixers/compressed_attention.h"

namespace moe {

CompressedAttention::CompressedAttention(const moe_compressed_attention& description,
                                         const Parts& parts)
    : limits_(parts.limits),
      origin_(parts.origin),
      heads_(checked_count(description.heads, "attention's heads")),
      head_size_(whole_groups(description.head_size, "the size of a head")),
      groups_(checked_count(description.group_outputs_count, "attention's groups")),
      group_size_(whole_groups(description.group_size, "the size of a group's output", 1 << 14)),
      window_(description.window),
      scale_(description.scale),
      rope_(parts.ropes.add(description.rope, head_size_)),
      bottleneck_(description.bottleneck, parts),
      query_(parts.weights.add_linear(description.query, heads_ * head_size_, bottleneck_.size())),
      key_value_(parts.weights.add_linear(description.key_value, head_size_, limits_.hidden_size)),
      output_(
          parts.weights.add_linear(description.output, limits_.hidden_size, groups_ * group_size_)),
      key_value_norm_(parts.weights.add_norm(description.key_value_norm, head_size_)),
      group_outputs_(
          parts.weights, listed(description.group_outputs, groups_),
          {group_size_, heads_ / groups_ * head_size_, group_size_, heads_ / groups_ * head_size_}),
      cache_(parts, head_size_, 1, window_),
      attention_(parts, {heads_, 1, head_size_, 0, head_size_, head_size_, head_size_},
                 parts.weights.add_any_vector(description.sinks, heads_)) {
  require(heads_ % groups_ == 0 && window_ >= 1,
          "compressed attention needs a window, and equal groups of heads");
  if (description.compressor != nullptr) {
    compressor_.emplace(*description.compressor, parts);
    require(compressor_->size() == head_size_, "a compressed entry must be as large as a head");
  }
  if (description.indexer != nullptr) {
    indexer_.emplace(*description.indexer, parts, bottleneck_.size());
    require(compressor_ && compressor_->ratio() == indexer_->ratio(),
            "an indexer needs a compressor of the same ratio");
  }
}

void CompressedAttention::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  bottleneck_.take_scratch(arena);
  keys_ = Rows(arena, tokens, head_size_);
  heads_in_place_ = Activations(arena, tokens, heads_ * head_size_);
  grouped_ = Activations(arena, tokens, groups_ * group_size_);
  attention_.take_scratch(arena);
  if (compressor_) compressor_->take_scratch(arena);
  if (indexer_) indexer_->take_scratch(arena);
}

bool CompressedAttention::wants_quantized_input() const {
  return bottleneck_.wants_quantized_input() || moe::wants_quantized_input({key_value_}) ||
         (compressor_ && compressor_->wants_quantized_input()) ||
         (indexer_ && indexer_->wants_quantized_input());
}

void CompressedAttention::store(const Compute& compute, const Place& place, int row) const {
  normalise(compute, key_value_norm_, keys_[row], head_size_);
  rope_.rotate(row, keys_[row]);
  cache_.store(*place.sequence, place.position, keys_[row], head_size_);
}

void CompressedAttention::prepare_queries(const Compute& compute, int row) const {
  for (int head = 0; head < heads_; ++head) {
    float* query = heads_in_place_.floats[row] + head * head_size_;
    normalise(compute, {nullptr, key_value_norm_.epsilon}, query, head_size_);
    rope_.rotate(row, query);
    multiply(query, head_size_, scale_);
  }
}

// A token reads its window, and then the entries that it can see or that were chosen for it.
void CompressedAttention::attend(const Compute& compute, const Batch& batch) const {
  // A block that sees ahead has the whole window before it besides.
  const auto end = [&](const Place& place) {
    return batch.sees_ahead ? static_cast<int>(place.sequence->tokens().size())
                            : place.position + 1;
  };
  const auto recent = [&](const Place& place) {
    const int block = batch.sees_ahead ? end(place) - place.sequence->length() : 0;
    return std::min(window_ + block, end(place) - origin_);
  };
  const auto length = [&](int row) {
    const Place& place = batch.places[row];
    if (!compressor_) return recent(place);
    return recent(place) + (indexer_ ? indexer_->count(place) : compressor_->entries(place));
  };
  const auto at = [&](int row, int index) -> const uint8_t* {
    const Place& place = batch.places[row];
    const int entry = index - recent(place);
    if (entry < 0) return cache_.row(*place.sequence, end(place) + entry);
    return compressor_->entry(place, indexer_ ? indexer_->chosen(row)[entry] : entry);
  };
  const Rows& heads = heads_in_place_.floats;
  attention_.attend(compute, batch.rows(), heads, {length, at}, heads);
}

void CompressedAttention::remember(const Compute& compute, const Batch& batch,
                                   const Activations& input) {
  project(compute, input, {0, batch.rows()}, {{key_value_, keys_}});
  compute.pool.for_rows(batch.rows(), [&](int row) { store(compute, batch.places[row], row); });
}

void CompressedAttention::replay(const Compute& compute, const Batch& batch) {
  if (compressor_) compressor_->replay(compute, batch);
  if (indexer_) indexer_->keys().replay(compute, batch);
}

void CompressedAttention::enter(Projector& projector, const Activations& input) const {
  const Activations& narrow = bottleneck_.run(projector, input);
  projector.project(narrow, {{query_, heads_in_place_.floats}});
  projector.project(input, {{key_value_, keys_}});
  if (compressor_) compressor_->enter(projector, input);
  if (indexer_) indexer_->enter(projector, input, narrow);
}

void CompressedAttention::mix(const Compute& compute, const Batch& batch) const {
  const int rows = batch.rows();
  compute.pool.for_rows(rows, [&](int row) {
    store(compute, batch.places[row], row);
    prepare_queries(compute, row);
  });
  if (compressor_) compressor_->mix(compute, batch);
  if (indexer_) indexer_->mix(compute, batch);

  attend(compute, batch);

  // The values carried their keys' rotations, and this makes those relative to the query.
  compute.pool.for_rows(rows, [&](int row) {
    for (int head = 0; head < heads_; ++head) {
      rope_.unrotate(row, heads_in_place_.floats[row] + head * head_size_);
    }
  });
}

void CompressedAttention::leave(Projector& projector, const Rows& output) const {
  projector.project(group_outputs_, heads_in_place_, grouped_.floats);
  projector.ready(output_, grouped_);
  projector.project(grouped_, {{output_, output}});
}

}  // namespace moe
