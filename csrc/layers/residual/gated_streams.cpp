#include "layers/residual/gated_streams.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

namespace moe {

GatedStreams::GatedStreams(const moe_gated_streams& description, const Parts& parts, bool for_head)
    : limits_(parts.limits),
      width_(limits_.streams * limits_.hidden_size),
      rank_(description.rank),
      per_stream_(1 / static_cast<float>(limits_.streams)),
      norm_(parts.weights.add_norm(description.norm, width_)),
      down_(parts.weights.add_linear(description.down, rank_, width_)),
      up_(parts.weights.add_linear(description.up, width_, rank_)),
      inject_(parts.weights.add_any_linear(description.inject, limits_.streams, width_)) {
  require(for_head || inject_.weight != nullptr, "a block's gated streams need `inject`");
}

void GatedStreams::take_scratch(Arena& arena) {
  normalised_ = Activations(arena, limits_.step_tokens, width_);
  narrow_ = Activations(arena, limits_.step_tokens, rank_);
  gates_ = Rows(arena, limits_.step_tokens, width_);
}

void GatedStreams::read(const Compute& compute, int rows, const Residual& residual,
                        const Activations& input, bool quantize) const {
  const int size = limits_.hidden_size;
  compute.pool.for_rows(rows, [&](int row) {
    float* values = normalised_.floats[row];
    for (int first = 0; first < width_; first += size) {
      compute.kernels.rms_norm(residual.streams[row] + first, norm_.weight->values + first, size,
                               norm_.epsilon, values + first);
    }
    if (wants_quantized_input({down_, inject_})) {
      compute.kernels.quantize(values, width_, normalised_.quantized(row));
    }
  });
  project(compute, normalised_, {0, rows}, {{down_, narrow_.floats}, {inject_, residual.shares}});
  compute.pool.for_rows(rows, [&](int row) {
    float* values = narrow_.floats[row];
    multiply(values, rank_, per_stream_);
    compute.kernels.sigmoid_gate(values, values, rank_, values);
    ready_for(compute, up_, narrow_, row);
  });
  project(compute, narrow_, {0, rows}, {{up_, gates_}});
  compute.pool.for_rows(rows, [&](int row) {
    float* values = input.floats[row];
    compute.kernels.sigmoid_gate(gates_[row], normalised_.floats[row], width_, gates_[row]);
    std::fill_n(values, size, 0.0F);
    for (int first = 0; first < width_; first += size) {
      compute.kernels.add_scaled(values, gates_[row] + first, per_stream_, size);
    }
    if (quantize) compute.kernels.quantize(values, size, input.quantized(row));
  });
}

// `read` normalises before it mixes, so no mix exists before the norm. This gives the plain mean.
void GatedStreams::mix(const Compute& compute, const Residual& residual, int row,
                       float* values) const {
  std::fill_n(values, limits_.hidden_size, 0.0F);
  for (int first = 0; first < width_; first += limits_.hidden_size) {
    compute.kernels.add_scaled(values, residual.streams[row] + first, per_stream_,
                               limits_.hidden_size);
  }
}

void GatedStreams::write(const Compute& compute, const Residual& residual, int row,
                         const float* output, float scale) const {
  const int size = limits_.hidden_size;
  for (int stream = 0; stream < limits_.streams; ++stream) {
    const float share = 2 * sigmoid(residual.shares[row][stream] * per_stream_);
    compute.kernels.add_scaled(residual.streams[row] + stream * size, output, scale * share, size);
  }
}

}  // namespace moe
