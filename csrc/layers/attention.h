// Causal grouped-query attention over the paged cache.
//
// A token's own key and value are stored first and read back like any other, so prefill and
// decode are one formula. Spans are merged in order whether one thread ran them all or many did.
#pragma once

#include "layers/rope.h"

namespace moe {

class Attention final : public Block {
 public:
  // This layer's part of every page starts at `page_offset`.
  Attention(const moe_attention& description, const Limits& limits, WeightSet& weights,
            const Rope& rope, const kernels::KvFormat& kv, size_t page_offset);

  size_t page_bytes() const { return head_bytes_ * kv_heads_; }

  void take_scratch(Arena& arena) override;
  bool wants_quantized_input() const override;
  bool keeps_state() const override { return true; }
  void run(const Compute& compute, const Batch& batch, const Activations& input,
           const Rows& output) override;

 private:
  // Queries of one segment that read one KV head, numbered by token and then by head.
  struct Task {
    const Segment* segment;
    int kv_head;
    int first_query;
    int queries;
    int spans;
  };

  void store(const Place& place, int row) const;
  std::span<const Task> plan(const Batch& batch) const;
  int position_of(const Task& task, int query) const;
  float* head_of(const Rows& rows, const Task& task, int query) const;
  void attend(const Task& task, int span, int thread, float* partials) const;
  void merge(const Compute& compute, const Task& task, int span, float* totals,
             const float* partials) const;
  void finish(const Task& task, const float* totals) const;
  void attend_by_task(const Compute& compute, std::span<const Task> tasks) const;
  bool attend_by_span(const Compute& compute, std::span<const Task> tasks) const;

  const Limits& limits_;
  int heads_;
  int kv_heads_;
  int head_size_;
  int group_size_ = 0;
  float scale_;
  Linear query_, key_, value_, output_;
  const Rope& rope_;
  const kernels::KvFormat& kv_;
  size_t page_offset_;
  size_t head_bytes_ = 0;
  size_t partial_floats_ = 0;

  Rows queries_, keys_, values_;
  Activations mixed_;
  Task* tasks_ = nullptr;
  float* scores_ = nullptr;
  float* partials_ = nullptr;
  size_t partial_capacity_ = 0;  // in queries
};

}  // namespace moe
