#include "layers/mixers/attention.h"

#include "layers/operations/products.h"

namespace moe {

Attention::Attention(const moe_attention& description, const Parts& parts)
    : limits_(parts.limits),
      origin_(parts.origin),
      heads_(checked_count(description.heads, "attention's heads")),
      kv_heads_(checked_count(description.kv_heads, "attention's KV heads")),
      head_size_(checked_count(description.head_size, "the size of a head")),
      query_stride_(description.gated != 0 ? 2 * head_size_ : head_size_),
      scale_(description.scale),
      norms_span_heads_(description.norms_span_heads != 0),
      rope_(parts.ropes.add(description.rope, head_size_)) {
  require(heads_ % kv_heads_ == 0, "attention's heads must be shared equally among its KV heads");
  require(!norms_span_heads_ || description.gated == 0, "a norm cannot span gated heads");
  const bool normed = description.query_norm != nullptr || description.key_norm != nullptr;
  if ((normed && !norms_span_heads_) || description.gated != 0 ||
      description.value_epsilon != nullptr) {
    whole_groups(head_size_, "the size of a head with a norm or a gate");
  }
  WeightSet& weights = parts.weights;
  const int hidden = limits_.hidden_size;
  const int inputs = parts.attention_inputs * hidden;
  const int kv_size = kv_heads_ * head_size_;
  query_ = weights.add_linear(description.query, heads_ * query_stride_, inputs);
  key_ = weights.add_linear(description.key, kv_size, inputs);
  value_ = weights.add_linear(description.value, kv_size, inputs);
  output_ = weights.add_linear(description.output, hidden, heads_ * head_size_);
  if (value_.weight == key_.weight && value_.bias == nullptr && key_.bias == nullptr) value_ = {};
  if (description.value_epsilon != nullptr) value_norm_ = Norm{nullptr, *description.value_epsilon};
  query_norm_ =
      weights.add_any_norm(description.query_norm, (norms_span_heads_ ? heads_ : 1) * head_size_);
  key_norm_ = weights.add_any_norm(description.key_norm, norms_span_heads_ ? kv_size : head_size_);

  const Vector* sinks = weights.add_any_vector(description.sinks, heads_);
  if (description.indexer == nullptr) {
    const PagedCache::Shape shape{heads_, kv_heads_, head_size_, query_stride_, description.window};
    dense_.emplace(parts, shape, sinks);
    return;
  }
  require(description.window == 0, "attention cannot have both a window and an indexer");
  const ListedAttention::Shape shape{heads_,     kv_heads_,     head_size_, head_size_,
                                     head_size_, query_stride_, head_size_};
  sparse_.emplace(
      Sparse{{*description.indexer, parts, hidden}, {parts, 2 * kv_size}, {parts, shape, sinks}});
}

std::optional<AttentionSpec> Attention::as_attention() const {
  if (!dense_) return std::nullopt;
  return AttentionSpec{
      .kv = dense_->format(),
      .page_offset = dense_->page_offset(),
      .page_bytes = dense_->page_bytes(),
      .window = dense_->shape().window,
      .heads = heads_,
      .kv_heads = kv_heads_,
      .key_size = head_size_,
      .value_size = head_size_,
      .query_stride = query_stride_,
      .scale = scale_,
      .sinks = dense_->sinks(),
      .rope = rope_,
      .rope_start = rope_.start(),
      .query_norm = query_norm_,
      .key_norm = key_norm_,
      .value_norm = value_norm_,
      .norms_span_heads = norms_span_heads_,
      .queries = queries_,
      .keys = keys_,
      .values = value_.weight != nullptr ? &values_ : nullptr,
      .mixed = mixed_.floats,
      .store = std::bind_front(&PagedCache::store, &*dense_),
  };
}

void Attention::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  queries_ = Rows(arena, tokens, heads_ * query_stride_);
  keys_ = Rows(arena, tokens, kv_heads_ * head_size_);
  values_ = Rows(arena, tokens, kv_heads_ * head_size_);
  mixed_ = Activations(arena, tokens, heads_ * head_size_);
  if (dense_) {
    dense_->take_scratch(arena);
  } else {
    sparse_->indexer.take_scratch(arena);
    sparse_->attention.take_scratch(arena);
  }
}

bool Attention::wants_quantized_input() const {
  return moe::wants_quantized_input({query_, key_, value_}) ||
         (sparse_ && (sparse_->indexer.wants_quantized_input() ||
                      sparse_->indexer.wants_quantized_query_input()));
}

void Attention::prepare_heads(const Compute& compute, const Norm& norm, int row, float* values,
                              int heads, int stride) const {
  const bool normed = norm.weight != nullptr;
  if (normed && norms_span_heads_) normalise(compute, norm, values, heads * head_size_);
  for (int head = 0; head < heads; ++head) {
    if (normed && !norms_span_heads_) normalise(compute, norm, values + head * stride, head_size_);
    rope_.rotate(row, values + head * stride);
  }
}

void Attention::store(const Compute& compute, const Place& place, int row) const {
  const int width = kv_heads_ * head_size_;
  if (value_.weight == nullptr) std::copy_n(keys_[row], kernels::padded(width), values_[row]);
  for (int first = 0; value_norm_ && first < width; first += head_size_) {
    normalise(compute, *value_norm_, values_[row] + first, head_size_);
  }
  prepare_heads(compute, key_norm_, row, keys_[row], kv_heads_, head_size_);
  if (dense_) {
    dense_->store(place, keys_[row], values_[row]);
    return;
  }
  for (int first = 0; first < width; first += head_size_) {
    const RowCache& cache = sparse_->cache;
    cache.store(*place.sequence, place.position, keys_[row] + first, head_size_, 2 * first);
    cache.store(*place.sequence, place.position, values_[row] + first, head_size_,
                2 * first + head_size_);
  }
}

// A token reads the groups that were chosen for it, and then its own unfinished one.
void Attention::attend_sparsely(const Compute& compute, const Batch& batch) const {
  const Indexer& indexer = sparse_->indexer;
  const int ratio = indexer.ratio();
  indexer.mix(compute, batch);
  const auto length = [&](int row) {
    return indexer.count(batch.places[row]) * ratio +
           (batch.places[row].position + 1 - origin_) % ratio;
  };
  const auto at = [&](int row, int index) -> const uint8_t* {
    const Place& place = batch.places[row];
    const int group = index / ratio < indexer.count(place) ? indexer.chosen(row)[index / ratio]
                                                           : indexer.keys().entries(place);
    return sparse_->cache.row(*place.sequence, origin_ + group * ratio + index % ratio);
  };
  sparse_->attention.attend(compute, batch.rows(), queries_, {length, at}, mixed_.floats);
}

void Attention::remember(const Compute& compute, const Batch& batch, const Activations& input) {
  project(compute, input, {0, batch.rows()}, {{key_, keys_}, {value_, values_}});
  compute.pool.for_rows(batch.rows(), [&](int row) { store(compute, batch.places[row], row); });
  if (!sparse_) return;
  CpuProjector projector(compute, batch);
  sparse_->indexer.keys().enter(projector, input);
  sparse_->indexer.keys().mix(compute, batch);
}

void Attention::replay(const Compute& compute, const Batch& batch) {
  if (sparse_) sparse_->indexer.keys().replay(compute, batch);
}

void Attention::enter(Projector& projector, const Activations& input) const {
  projector.project(input, {{query_, queries_}, {key_, keys_}, {value_, values_}});
  if (sparse_) sparse_->indexer.enter(projector, input, input);
}

void Attention::mix(const Compute& compute, const Batch& batch) const {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    store(compute, batch.places[row], row);
    prepare_heads(compute, query_norm_, row, queries_[row], heads_, query_stride_);
    for (int head = 0; head < heads_; ++head) {
      multiply(queries_[row] + head * query_stride_, head_size_, scale_);
    }
  });

  if (dense_) {
    dense_->attend(compute, batch, queries_, mixed_.floats);
  } else {
    attend_sparsely(compute, batch);
  }

  compute.pool.for_rows(batch.rows(), [&](int row) {
    for (int head = 0; query_stride_ > head_size_ && head < heads_; ++head) {
      float* values = mixed_.floats[row] + head * head_size_;
      const float* gate = queries_[row] + head * query_stride_ + head_size_;
      compute.kernels.sigmoid_gate(gate, values, head_size_, values);
    }
    ready_for(compute, output_, mixed_, row);
  });
}

void Attention::leave(Projector& projector, const Rows& output) const {
  projector.project(mixed_, {{output_, output}});
}

}  // namespace moe
