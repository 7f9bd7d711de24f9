// The whole forward pass: embedding, blocks joined by the residual streams, and the output head.
#pragma once

#include <memory>
#include <vector>

#include "layers/feed_forwards/mixture.h"
#include "layers/heads/draft_head.h"
#include "layers/network/offload.h"
#include "layers/residual/stage.h"

namespace moe {

// One run of some segments through the blocks. Between two stages, all that it has in scratch
// memory is its residual, so one pass at a time can pause there while others run.
struct Pass {
  bool may_pause = false;
  std::vector<Segment> segments{};
  size_t next_stage = 0;
  size_t end_of_declined = 0;  // a device has left the stages before this one to the CPU
  bool was_interrupted = false;
};

class Network {
 public:
  // The head makes this many rows of logits at a time, since each is as wide as the vocabulary.
  static constexpr int kLogitRows = 32;

  Network(const moe_network& description, const kernels::KvFormat& kv, int threads,
          WeightSet& weights, Experts& experts);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  void add(const moe_layer& layer);

  int vocabulary_size() const { return limits_.vocabulary_size; }
  const Limits& limits() const { return limits_; }
  const StateLayout& state() const { return state_; }
  void set_step_tokens(int step_tokens);
  void take_scratch(Arena& arena);

  // A GPU backend uses these to offload parts of the network.
  int layers() const { return static_cast<int>(layer_ends_.size()); }
  size_t first_stage_of(int layer) const { return layer == 0 ? 0 : layer_ends_[layer - 1] + 1; }
  bool starts_layer(size_t stage) const { return first_stage_of(layer_of(stage)) == stage; }
  const Stage& stage(size_t index) const { return stages_[index]; }
  const Connection& head_connection() const { return *head_connection_; }
  const Matrix& head() const { return *head_.matrix; }
  void offload_stage_to(size_t index, Offload* offload) { offloads_[index] = offload; }
  void offload_head_to(Offload* offload, int sizes) {
    head_offload_ = offload;
    head_sizes_ = sizes;
  }

  // The most tokens of a pass.
  int most_tokens(bool may_pause) const;

  // Starts on the staged tokens of each segment, whose first_row is set here.
  void begin(const Compute& compute, Pass& pass, Supervisor& supervisor);
  // Runs the next stage, or a device's next stages, and returns whether the pass has more to do.
  // Segments that the supervisor turns down are removed. At the end, the rest hold only their
  // output rows, packed from row 0.
  bool advance(const Compute& compute, Pass& pass, Supervisor& supervisor);
  // What the output head gets for one of the output rows.
  const float* hidden(int row) const { return workspace_.input.floats[row]; }
  // The logits of up to kLogitRows of the output rows, valid until the next call.
  const Rows& logits(const Compute& compute, int first_row, int count) const;

  // Redoes the carried state of segments whose drafts were taken back. It overwrites the logits.
  void replay(const Compute& compute, Pass& pass, Supervisor& supervisor);

  // Null if the model has no draft head. The head's Experts have the first keys, and its carried
  // state comes first in a sequence's.
  const DraftHead* draft_head() const { return draft_head_.get(); }
  size_t head_carried_bytes() const { return head_carried_bytes_; }
  // Runs the head, and keeps each segment's output rows, packed from row 0. Throws if its weights
  // are damaged.
  void draft(const Compute& compute, Pass& pass, Supervisor& supervisor);
  // As `logits`. A row is of use only after `refine_draft`.
  const Rows& draft_logits(const Compute& compute, int first_row, int count) const;
  float refine_draft(const Compute& compute, int row, int32_t previous, float* logits) const {
    return draft_head_->refine(compute, workspace_, row, previous, logits);
  }

 private:
  void add(Stage stage);
  void for_each_sublayer(FunctionRef<void(const Sublayer&)> use) const;
  const Rows& logits(const Compute& compute, int first_row, int count,
                     const OutputHead& head) const;
  void lay_out(const Compute& compute, Pass& pass, Supervisor& supervisor);
  void prune(const Compute& compute, Pass& pass, Supervisor& supervisor, bool outputs_only);
  bool has_unread_rows() const;
  bool looks_ahead(const Pass& pass) const;
  void look_ahead(const Compute& compute, size_t index, const Workspace& workspace) const;
  void pack(std::vector<Segment>& segments, bool outputs_only) const;
  size_t end_of_offer(const Pass& pass) const;
  bool run_on_device(const Compute& compute, Pass& pass);
  void run_on_cpu(const Compute& compute, Pass& pass) const;
  void feed_draft_head(const Compute& compute, size_t index) const;
  void fail_spoiled(const Compute& compute, FunctionRef<Error(int row)> explain) const;
  int layer_of(size_t stage) const;
  void blame(const Compute& compute, size_t index) const;

  Limits limits_;
  Ropes ropes_;
  StateLayout state_;
  Parts parts_;
  Embedding embedding_;
  std::vector<Stage> stages_;
  std::vector<Offload*> offloads_;  // for each stage
  std::vector<size_t> layer_ends_;  // the last stage of each
  size_t stateful_stages_ = 1;      // up to and including the last that keeps state, or the first
  std::unique_ptr<Connection> head_connection_;
  OutputHead head_;
  Offload* head_offload_ = nullptr;
  int head_sizes_ = 0;              // of the batches that it takes
  uint64_t batch_with_logits_ = 0;  // the last whose logits came with its stages
  std::unique_ptr<DraftHead> draft_head_;
  size_t head_carried_bytes_ = 0;
  // The errors for dense weights that were found at load not to be finite. Damage to the draft
  // head's weights spoils only drafts.
  std::exception_ptr damage_;
  std::exception_ptr draft_damage_;

  Place* places_ = nullptr;
  Residual long_residual_;  // for the pass that may pause
  Residual short_residual_;
  // The pass that the places and the ropes are prepared for, and its batch and buffers.
  const Pass* current_ = nullptr;
  Batch batch_{};
  Workspace workspace_;
  Rows logits_;
};

}  // namespace moe
