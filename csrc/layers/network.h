// The whole forward pass: embedding, blocks joined by the residual stream, and the output head.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "layers/mixture.h"
#include "layers/rope.h"

namespace moe {

class Network {
 public:
  // The head makes this many rows of logits at a time, since each is as wide as the vocabulary.
  static constexpr int kLogitRows = 32;

  Network(const moe_model_options& options, const kernels::Kernels& kernels, int threads,
          WeightSet& weights, Experts& experts);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  void add(const moe_residual& residual, const moe_attention& description);
  void add(const moe_residual& residual, const moe_feed_forward& description);
  void add(const moe_residual& residual, const moe_mixture& description);

  const Limits& limits() const { return limits_; }
  int vocabulary_size() const { return head_->rows; }
  size_t page_bytes() const { return page_bytes_; }
  void set_step_tokens(int step_tokens);
  void take_scratch(Arena& arena);

  // Runs the staged tokens of each segment, whose first_row is set here. Before every block, the
  // segments that the supervisor turns down are removed. On return, the rest hold only their
  // output rows, packed from row 0.
  void forward(const Compute& compute, std::vector<Segment>& segments, Supervisor& supervisor);
  // The logits of up to kLogitRows of the output rows, valid until the next call.
  const Rows& logits(const Compute& compute, int first_row, int count) const;

 private:
  struct Norm {
    const Vector* weight;
    float epsilon;
  };
  struct Sublayer {
    Norm norm;
    float scale;
    std::unique_ptr<Block> block;
    const Mixture* mixture = nullptr;  // the block, if it is one
    size_t next_mixture = 0;           // from a mixture, the sublayer of the next; else 0
  };

  Norm add_norm(const moe_norm& description);
  void add_block(const moe_residual& residual, std::unique_ptr<Block> block);
  Batch lay_out(const Compute& compute, std::vector<Segment>& segments,
                Supervisor& supervisor) const;
  void look_ahead(const Compute& compute, const Batch& batch, size_t index) const;
  void embed(const Place& place, int row) const;
  void pack(std::vector<Segment>& segments, bool outputs_only) const;
  void normalise(const Compute& compute, int rows, const Norm& norm, bool quantize) const;

  Limits limits_;
  WeightSet& weights_;
  Experts& experts_;
  const kernels::KvFormat* kv_;
  const Matrix* embedding_;
  float embedding_scale_;
  std::deque<Rope> ropes_;
  std::vector<Sublayer> sublayers_;
  size_t stateful_sublayers_ = 0;  // up to and including the last that keeps state
  Norm final_norm_;
  const Matrix* head_;
  float logit_scale_;
  size_t page_bytes_ = 0;

  Place* places_ = nullptr;
  Rows residual_;
  Activations normalised_;
  Rows update_;
  Rows logits_;
};

}  // namespace moe
