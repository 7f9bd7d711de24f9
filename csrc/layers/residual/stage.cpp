#include "layers/residual/stage.h"

#include <atomic>

#include "layers/embeddings/ngram_embedding.h"
#include "layers/operations/finite.h"

namespace moe {
namespace {

class Gain final : public Block {
 public:
  Gain(const Vector* gain, const Limits& limits)
      : width_(limits.streams * limits.hidden_size), gain_(gain) {}

  void take_scratch(Arena& /*arena*/) override {}
  bool wants_quantized_input() const override { return false; }
  bool keeps_state() const override { return false; }
  void run(const Compute& compute, const Batch& batch, const Activations& /*input*/,
           const Rows& streams) override {
    compute.pool.for_rows(batch.rows(),
                          [&](int row) { multiply(streams[row], width_, gain_->values[0]); });
  }

 private:
  int width_;
  const Vector* gain_;
};

}  // namespace

Stage::Stage(const moe_stage& description, const Parts& parts)
    : hidden_size_(parts.limits.hidden_size) {
  if (description.sublayer != nullptr) {
    sublayers_.emplace_back(*description.sublayer, parts);
  } else if (const moe_parallel* parallel = description.parallel) {
    is_parallel_ = true;
    for (const moe_sublayer& each : listed(parallel->sublayers, parallel->sublayers_count)) {
      require(each.input.norm != nullptr,
              "parallel sublayers read one stream, through plain norms");
      sublayers_.emplace_back(each, parts);
    }
    sum_norm_ = parts.weights.add_any_norm(parallel->output_norm, hidden_size_);
  } else {
    require(description.ngram_embedding != nullptr, "a layer lacks one of its sublayers");
    sublayers_.emplace_back(std::make_unique<NgramEmbedding>(*description.ngram_embedding, parts));
  }
}

Stage::Stage(const moe_tensor& gain, const Parts& parts)
    : gain_(parts.weights.add_vector(gain, 1)), hidden_size_(parts.limits.hidden_size) {
  sublayers_.emplace_back(std::make_unique<Gain>(gain_, parts.limits));
}

bool Stage::keeps_state() const {
  return std::any_of(sublayers_.begin(), sublayers_.end(),
                     [](const Sublayer& each) { return each.block().keeps_state(); });
}

const Sublayer* Stage::routed() const {
  const auto found = std::find_if(sublayers_.begin(), sublayers_.end(),
                                  [](const Sublayer& each) { return each.mixture() != nullptr; });
  return found != sublayers_.end() ? &*found : nullptr;
}

bool Stage::run(const Compute& compute, const Batch& batch, const Workspace& workspace) const {
  if (!is_parallel_) return sublayers_.front().run(compute, batch, workspace);
  compute.pool.for_rows(batch.rows(), [&](int row) {
    std::fill_n(workspace.sum[row], kernels::padded(hidden_size_), 0.0F);
  });
  for (const Sublayer& sublayer : sublayers_) sublayer.add_to_sum(compute, batch, workspace);
  std::atomic<bool> finite = true;
  compute.pool.for_rows(batch.rows(), [&](int row) {
    if (sum_norm_.weight != nullptr)
      normalise(compute, sum_norm_, workspace.sum[row], hidden_size_);
    float* values = workspace.residual.streams[row];
    compute.kernels.add_scaled(values, workspace.sum[row], 1, hidden_size_);
    if (!is_finite_row(compute.kernels, values, hidden_size_)) finite = false;
  });
  return finite;
}

}  // namespace moe
