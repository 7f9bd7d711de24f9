#include "layers/heads/eagle_head.h"

#include "layers/operations/products.h"

namespace moe {

EagleHead::EagleHead(const moe_eagle_head& description, const Parts& parts,
                     const Borrowed& borrowed)
    : DraftHead({description.output, parts,
                 description.output != nullptr ? OutputHead{nullptr, 1, 0} : borrowed.head}),
      limits_(parts.limits),
      kv_(parts.kv),
      size_(limits_.hidden_size),
      embedding_(borrowed.embedding.replaced(description.embedding, 1, parts)),
      normed_residual_(description.normed_residual != 0),
      after_norm_(description.after_norm != 0),
      embedding_norm_(parts.weights.add_norm(description.embedding_norm, size_)),
      last_feature_(parts, size_, 1, 1) {
  taps_ = {description.taps, description.taps_count, limits_};
  if (const int count = description.tap_norms_count; count != 0) {
    require(count == 1 || count == taps_.count(), "a head's taps have one norm, or one each");
    for (const moe_norm& norm : listed(description.tap_norms, count)) {
      tap_norms_.push_back(parts.weights.add_norm(norm, taps_.width() / count));
    }
  }
  context_ = parts.weights.add_linear(description.context, size_, taps_.width());
  Parts shifted = parts;
  shifted.origin = 1;
  shifted.attention_inputs = 2;
  const moe_attention* attention = add_layer(description.layer, shifted).attention;
  require(attention != nullptr && attention->indexer == nullptr &&
              sublayers_.front().connection()->spec().kind == Connection::Spec::Kind::kOneStream,
          "an EAGLE head has plain attention, after a plain norm");
  head_connection_ = make_connection(description.head_input, parts, true);
}

void EagleHead::take_own_scratch(Arena& arena) {
  DraftHead::take_own_scratch(arena);
  wide_ = Activations(arena, 0, limits_.step_tokens, extra_columns());
}

// The residual's extra columns: first the taps, and once those are read, the attention's input.
Activations EagleHead::wide(const Workspace& workspace) const {
  Activations result = wide_;
  result.floats = taps_.in(workspace.residual);
  return result;
}

void EagleHead::store_features(const Compute& compute, const Batch& batch,
                               const Rows& features) const {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    const auto [sequence, position] = batch.places[row];
    last_feature_.store(*sequence, position, features[row], size_);
  });
}

void EagleHead::join(const Compute& compute, const Batch& batch, const Activations& joined,
                     const Rows& residual) const {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    const auto [sequence, position] = batch.places[row];
    float* embedded = joined.floats[row];
    float* feature = embedded + size_;
    embedding_.read(sequence->tokens()[position], 1, embedded);
    normalise(compute, embedding_norm_, embedded, size_);
    // Nothing reads what position 0 caches, but it has to be finite.
    kv_.widen(last_feature_.row(*sequence, std::max(position - 1, 0)), size_, residual[row]);
    std::copy_n(residual[row], size_, feature);
    normalise(compute, sublayers_.front().connection()->spec().norm, feature, size_);
    if (normed_residual_) std::copy_n(feature, size_, residual[row]);
    compute.kernels.quantize(embedded, 2 * size_, joined.quantized(row));
  });
}

void EagleHead::remember(const Compute& compute, const Batch& batch, const Workspace& model) {
  const Activations input = wide(model);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    const int count = static_cast<int>(tap_norms_.size());
    for (int index = 0; index < count; ++index) {
      const int width = taps_.width() / count;
      normalise(compute, tap_norms_[index], input.floats[row] + index * width, width);
    }
    ready_for(compute, context_, input, row);
  });
  project(compute, input, {0, batch.rows()}, {{context_, model.output}});
  store_features(compute, batch, model.output);
  join(compute, batch, input, model.output);
  sublayers_.front().block().remember(compute, batch, input);
}

void EagleHead::draft(const Compute& compute, const Batch& batch, const Workspace& workspace) {
  const Activations input = wide(workspace);
  join(compute, batch, input, workspace.residual.streams);
  sublayers_.front().block().run(compute, batch, input, workspace.output);
  sublayers_.front().write(compute, batch.rows(), workspace);
  sublayers_.back().run(compute, batch, workspace);
  head_connection_->read(compute, batch.rows(), workspace.residual, workspace.input, true);
  store_features(compute, batch, after_norm_ ? workspace.input.floats : workspace.residual.streams);
}

}  // namespace moe
