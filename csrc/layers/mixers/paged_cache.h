// One layer's keys and values, for queries that read every position of a range.
//
// A token's own key and value are stored first and read back like any other, so prefill and
// decode are one formula.
#pragma once

#include "layers/mixers/span_softmax.h"
#include "layers/operations/parts.h"

namespace moe {

class PagedCache {
 public:
  struct Shape {
    int heads;
    int kv_heads;
    int head_size;
    int query_stride;  // from one head to the next
    int window;        // 0 for all positions
  };

  PagedCache(const Parts& parts, const Shape& shape, const Vector* sinks);

  const Shape& shape() const { return shape_; }
  const kernels::KvFormat& format() const { return kv_; }
  const Vector* sinks() const { return sinks_; }
  // Where this layer's keys and values are within each page.
  size_t page_offset() const { return page_offset_; }
  size_t page_bytes() const { return head_bytes_ * shape_.kv_heads; }

  void take_scratch(Arena& arena);
  void store(const Place& place, const float* keys, const float* values) const;
  // The queries are of no use afterwards.
  void attend(const Compute& compute, const Batch& batch, const Rows& queries,
              const Rows& outputs) const;

 private:
  // Queries of one segment that read one KV head, numbered by token and then by head.
  struct Task {
    const Segment* segment;
    int kv_head;
    int first_query;
    int queries;
    bool sees_ahead;
  };
  struct Query {
    int row;
    int head;
    kernels::Visible visible;
  };

  int plan(const Batch& batch) const;
  Query query_of(const Task& task, int query) const;
  void attend_span(const Task& task, int span, const Rows& queries, int thread,
                   float* partials) const;

  const Limits& limits_;
  const kernels::KvFormat& kv_;
  Shape shape_;
  int origin_;
  int group_size_;
  size_t head_bytes_;
  size_t page_offset_;
  const Vector* sinks_;
  SpanSoftmax softmax_;

  Task* tasks_ = nullptr;
  float* scores_ = nullptr;
};

}  // namespace moe
