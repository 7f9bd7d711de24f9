#include "layers/residual/connection.h"

#include "layers/residual/gated_streams.h"
#include "layers/residual/sinkhorn_streams.h"

namespace moe {
namespace {

// x += scale * block(norm(x))
class OneStream final : public Connection {
 public:
  OneStream(const moe_norm& description, const Parts& parts)
      : size_(parts.limits.hidden_size), norm_(parts.weights.add_norm(description, size_)) {
    require(parts.limits.streams == 1, "a plain norm reads one stream");
  }

  Spec spec() const override { return {Spec::Kind::kOneStream, norm_}; }

  void read(const Compute& compute, int rows, const Residual& residual, const Activations& input,
            bool quantize) const override {
    compute.pool.for_rows(rows, [&](int row) {
      float* values = input.floats[row];
      compute.kernels.rms_norm(residual.streams[row], norm_.weight->values, size_, norm_.epsilon,
                               values);
      if (quantize) compute.kernels.quantize(values, size_, input.quantized(row));
    });
  }

  void write(const Compute& compute, const Residual& residual, int row, const float* output,
             float scale) const override {
    compute.kernels.add_scaled(residual.streams[row], output, scale, size_);
  }

  void mix(const Compute& /*compute*/, const Residual& residual, int row,
           float* values) const override {
    std::copy_n(residual.streams[row], size_, values);
  }

 private:
  int size_;
  Norm norm_;
};

}  // namespace

std::unique_ptr<Connection> make_connection(const moe_input& description, const Parts& parts,
                                            bool for_head) {
  if (description.norm != nullptr) return std::make_unique<OneStream>(*description.norm, parts);
  whole_groups(parts.limits.hidden_size, "the size of a stream", 1 << 16);
  if (description.sinkhorn_streams != nullptr) {
    return std::make_unique<SinkhornStreams>(*description.sinkhorn_streams, parts, for_head);
  }
  require(description.gated_streams != nullptr, "a block has no input");
  return std::make_unique<GatedStreams>(*description.gated_streams, parts, for_head);
}

}  // namespace moe
