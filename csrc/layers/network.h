// The whole forward pass: embedding, blocks joined by the residual streams, and the output head.
#pragma once

#include <memory>
#include <vector>

#include "layers/connection.h"
#include "layers/mixture.h"

namespace moe {

class Network {
 public:
  // The head makes this many rows of logits at a time, since each is as wide as the vocabulary.
  static constexpr int kLogitRows = 32;

  Network(const moe_network& description, const kernels::KvFormat& kv, int threads,
          WeightSet& weights, Experts& experts);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  void add(const moe_layer& layer);

  const Limits& limits() const { return limits_; }
  int vocabulary_size() const { return limits_.vocabulary_size; }
  const StateLayout& state() const { return state_; }
  void set_step_tokens(int step_tokens);
  void take_scratch(Arena& arena);

  // Runs the staged tokens of each segment, whose first_row is set here. Before every block, the
  // segments that the supervisor turns down are removed. On return, the rest hold only their
  // output rows, packed from row 0.
  void forward(const Compute& compute, std::vector<Segment>& segments, Supervisor& supervisor);
  // The logits of up to kLogitRows of the output rows, valid until the next call.
  const Rows& logits(const Compute& compute, int first_row, int count) const;

 private:
  struct Sublayer {
    std::unique_ptr<Connection> connection;  // without one, the block works on the streams
    float scale;
    std::unique_ptr<Block> block;
    const Mixture* mixture = nullptr;  // the block, if it is one
    size_t next_mixture = 0;           // from a mixture, the sublayer of the next; else 0
  };

  std::unique_ptr<Block> make_block(const moe_block& description) const;
  void add(std::unique_ptr<Connection> connection, float scale, std::unique_ptr<Block> block);
  Batch lay_out(const Compute& compute, std::vector<Segment>& segments, Supervisor& supervisor);
  void look_ahead(const Compute& compute, const Batch& batch, size_t index) const;
  void embed(const Place& place, int row) const;
  void pack(std::vector<Segment>& segments, bool outputs_only) const;
  void run(const Compute& compute, const Batch& batch, const Sublayer& sublayer) const;

  Limits limits_;
  Ropes ropes_;
  StateLayout state_;
  Parts parts_;
  const Matrix* embedding_;
  float embedding_scale_;
  std::vector<Sublayer> sublayers_;
  size_t stateful_sublayers_ = 0;  // up to and including the last that keeps state
  std::unique_ptr<Connection> head_connection_;
  const Matrix* head_;
  float logit_scale_;

  Place* places_ = nullptr;
  Residual residual_;
  Activations input_;
  Rows output_;
  Rows logits_;
};

}  // namespace moe
