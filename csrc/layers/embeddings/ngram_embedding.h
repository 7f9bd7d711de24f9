// An embedding of the last few tokens, hashed into a table on disk and added to the streams.
//
// Its rows are known from the tokens alone, so their reads start when the pass does.
#pragma once

#include "layers/operations/convolution.h"
#include "layers/operations/row_log.h"

namespace moe {

// This block reads and updates the residual streams directly.
class NgramEmbedding final : public Block {
 public:
  NgramEmbedding(const moe_ngram_embedding& description, const Parts& parts);

  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override { return false; }
  bool keeps_state() const override { return true; }
  void expect(const Compute& compute, const Batch& batch) const override;
  void run(const Compute& compute, const Batch& batch, const Activations& input,
           const Rows& output) override;
  void replay(const Compute& compute, const Batch& batch) override;

 private:
  void add_hashes(const moe_ngram_embedding& description, WeightSet& weights);
  int64_t table_row(const Place& place, int head) const;
  void read(const Compute& compute, const Batch& batch, const Segment& segment) const;
  void gate(const Compute& compute, int row, float* streams) const;

  const Limits& limits_;
  int row_size_;
  int heads_per_length_;
  int heads_;
  int boundary_token_;
  int width_;  // of all streams
  RowTable* table_;
  Convolution convolution_;
  RowLog log_;
  const Integers* multipliers_ = nullptr;
  const Integers* head_rows_ = nullptr;
  const Integers* head_offsets_ = nullptr;
  Linear key_, value_;
  Norm key_norm_, query_norm_, convolution_norm_;

  Activations embedded_;
  Rows keys_, values_, gated_;
};

}  // namespace moe
