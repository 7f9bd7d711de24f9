#include "layers/heads/mtp_head.h"

namespace moe {

MtpHead::MtpHead(const moe_mtp_head& description, const Parts& parts, const Borrowed& borrowed)
    : DraftHead({nullptr, parts, borrowed.head}),
      limits_(parts.limits),
      kv_(parts.kv),
      borrowed_(borrowed),
      width_(limits_.streams * limits_.hidden_size),
      after_norm_(description.after_norm != 0),
      streams_share_norm_(text_of(description.stream_norm) == "shared"),
      normalised_together_(text_of(description.stream_norm) == "joint" ? width_
                                                                       : limits_.hidden_size),
      hidden_norm_(parts.weights.add_norm(description.hidden_norm,
                                          streams_share_norm_ ? limits_.hidden_size : width_)),
      embedding_norm_(parts.weights.add_norm(description.embedding_norm, limits_.hidden_size)),
      last_hidden_(parts, width_, 1, 1) {
  const int size = limits_.hidden_size;
  const bool apart = is_present(description.hidden);
  require(limits_.streams == 1 || !after_norm_,
          "an MTP head must read several streams as they are, and not after their norm");
  embedding_ = {parts.weights.add_matrix(description.embedding, size, apart ? size : 2 * size)};
  if (apart) {
    const std::vector<moe_tensor> matrices(limits_.streams, description.hidden);
    hidden_.emplace(parts.weights, matrices, GroupedLinear::Shape{size, size, size, size});
  }
  Parts shifted = parts;
  shifted.origin = 1;
  add_layer(description.layer, shifted);
  head_connection_ = make_connection(description.head_input, parts, true);
}

void MtpHead::take_scratch(Arena& arena) {
  joined_ = Activations(arena, limits_.step_tokens, limits_.hidden_size + width_);
}

void MtpHead::store_hidden(const Compute& compute, const Batch& batch, const Rows& hidden) const {
  compute.pool.for_rows(batch.rows(), [&](int row) {
    float* values = joined_.floats[row];
    std::copy_n(hidden[row], width_, values);
    for (int first = 0; first < width_; first += normalised_together_) {
      normalise(compute, hidden_norm_, values + first, normalised_together_,
                streams_share_norm_ ? 0 : first);
    }
    last_hidden_.store(*batch.places[row].sequence, batch.places[row].position, values, width_);
  });
}

// Leaves each row's embedding in `joined_`, and after it `width` values of its hidden state.
void MtpHead::gather(const Compute& compute, const Batch& batch, int first, int width) const {
  const int size = limits_.hidden_size;
  compute.pool.for_rows(batch.rows(), [&](int row) {
    const auto [sequence, position] = batch.places[row];
    float* values = joined_.floats[row];
    borrowed_.embedding.read(sequence->tokens()[position], 1, values);
    normalise(compute, embedding_norm_, values, size);
    // Nothing reads what position 0 caches, but it has to be finite.
    const uint8_t* hidden = last_hidden_.row(*sequence, std::max(position - 1, 0));
    kv_.widen(hidden + kv_.row_bytes(first), width, values + size);
    ready_for(compute, embedding_, joined_, row);
  });
}

// Makes the layer's streams.
void MtpHead::join(const Compute& compute, const Batch& batch, const Workspace& workspace) const {
  const int size = limits_.hidden_size;
  const Rows& streams = workspace.residual.streams;
  if (!hidden_) {
    for (int first = 0; first < width_; first += size) {
      gather(compute, batch, first, size);
      const Rows stream = streams.from_column(first);
      project(compute, joined_, {0, batch.rows()}, {{embedding_, stream}});
    }
    return;
  }
  gather(compute, batch, 0, width_);
  project(compute, joined_, {0, batch.rows()}, {{embedding_, workspace.output}});
  hidden_->run(compute, batch.rows(), joined_.from_column(size), streams);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    for (int first = 0; first < width_; first += size) {
      compute.kernels.add_scaled(streams[row] + first, workspace.output[row], 1, size);
    }
  });
}

void MtpHead::remember(const Compute& compute, const Batch& batch, const Workspace& model) {
  if (after_norm_) {
    borrowed_.head_connection.read(compute, batch.rows(), model.residual, model.input, false);
  }
  store_hidden(compute, batch, after_norm_ ? model.input.floats : model.residual.streams);
  Workspace own = model;
  own.residual.streams.values += width_;
  join(compute, batch, own);
  const Sublayer& mixer = sublayers_.front();
  mixer.read(compute, batch.rows(), own, mixer.block().wants_quantized_input());
  mixer.block().remember(compute, batch, own.input);
}

void MtpHead::draft(const Compute& compute, const Batch& batch, const Workspace& workspace) {
  join(compute, batch, workspace);
  for (const Sublayer& sublayer : sublayers_) sublayer.run(compute, batch, workspace);
  head_connection_->read(compute, batch.rows(), workspace.residual, workspace.input, true);
  // In the next drafting pass, the head's hidden state stands in for the model's.
  store_hidden(compute, batch, after_norm_ ? workspace.input.floats : workspace.residual.streams);
}

}  // namespace moe
