#include "layers/residual/sinkhorn_streams.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

namespace moe {

SinkhornStreams::SinkhornStreams(const moe_sinkhorn_streams& description, const Parts& parts,
                                 bool for_head)
    : limits_(parts.limits),
      streams_(limits_.streams),
      share_count_(for_head ? streams_ : (2 + streams_) * streams_),
      iterations_(checked_count(description.iterations, "Sinkhorn's iterations")),
      epsilon_(description.epsilon),
      mixer_{parts.weights.add_matrix(description.weight, share_count_,
                                      streams_ * limits_.hidden_size)},
      bias_(parts.weights.add_vector(description.bias, share_count_)),
      scales_(parts.weights.add_vector(description.scales, for_head ? 1 : 3)),
      norm_(parts.weights.add_norm(description.norm, limits_.hidden_size)) {}

void SinkhornStreams::take_scratch(Arena& arena) {
  flat_ = Activations(arena, limits_.step_tokens, streams_ * limits_.hidden_size);
}

// Divides each row or column by its sum. `step` is within one, and `stride` between them.
void SinkhornStreams::balance(float* matrix, int step, int stride) const {
  for (int line = 0; line < streams_; ++line, matrix += stride) {
    float sum = 0;
    for (int i = 0; i < streams_; ++i) sum += matrix[i * step];
    for (int i = 0; i < streams_; ++i) matrix[i * step] /= sum + epsilon_;
  }
}

void SinkhornStreams::settle(float* shares) const {
  for (int i = 0; i < share_count_; ++i) {
    const int kind = std::min(i / streams_, 2);
    shares[i] = shares[i] * scales_->values[kind] + bias_->values[i];
    if (kind == 0) shares[i] = sigmoid(shares[i]) + epsilon_;
    if (kind == 1) shares[i] = 2 * sigmoid(shares[i]);
  }
  if (share_count_ == streams_) return;

  float* matrix = shares + 2 * streams_;
  for (float* row = matrix; row < shares + share_count_; row += streams_) {
    const float largest = *std::max_element(row, row + streams_);
    float sum = 0;
    for (int i = 0; i < streams_; ++i) sum += row[i] = std::exp(row[i] - largest);
    for (int i = 0; i < streams_; ++i) row[i] = row[i] / sum + epsilon_;
  }
  for (int iteration = 0; iteration < iterations_; ++iteration) {
    if (iteration > 0) balance(matrix, 1, streams_);
    balance(matrix, streams_, 1);
  }
}

void SinkhornStreams::mix(const Compute& compute, const Residual& residual, int row,
                          float* values) const {
  const int size = limits_.hidden_size;
  std::fill_n(values, size, 0.0F);
  for (int stream = 0; stream < streams_; ++stream) {
    compute.kernels.add_scaled(values, residual.streams[row] + stream * size,
                               residual.shares[row][stream], size);
  }
}

void SinkhornStreams::read(const Compute& compute, int rows, const Residual& residual,
                           const Activations& input, bool quantize) const {
  const int size = limits_.hidden_size;
  compute.pool.for_rows(rows, [&](int row) {
    compute.kernels.rms_norm(residual.streams[row], nullptr, streams_ * size, norm_.epsilon,
                             flat_.floats[row]);
    ready_for(compute, mixer_, flat_, row);
  });
  project(compute, flat_, {0, rows}, {{mixer_, residual.shares}});
  compute.pool.for_rows(rows, [&](int row) {
    float* values = input.floats[row];
    settle(residual.shares[row]);
    mix(compute, residual, row, values);
    normalise(compute, norm_, values, size);
    if (quantize) compute.kernels.quantize(values, size, input.quantized(row));
  });
}

void SinkhornStreams::write(const Compute& compute, const Residual& residual, int row,
                            const float* output, float scale) const {
  constexpr int kRun = 256;
  const int size = limits_.hidden_size;
  const float* shares = residual.shares[row] + streams_;
  const float* matrix = shares + streams_;
  for (int first = 0; first < size; first += kRun) {
    const int count = std::min(kRun, size - first);
    float* streams = residual.streams[row] + first;
    float before[kMostStreams][kRun];
    for (int from = 0; from < streams_; ++from)
      std::copy_n(streams + from * size, count, before[from]);
    for (int to = 0; to < streams_; ++to, streams += size) {
      std::fill_n(streams, count, 0.0F);
      compute.kernels.add_scaled(streams, output + first, scale * shares[to], count);
      for (int from = 0; from < streams_; ++from) {
        compute.kernels.add_scaled(streams, before[from], matrix[from * streams_ + to], count);
      }
    }
  }
}

}  // namespace moe
