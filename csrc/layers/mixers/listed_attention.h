// Attention in which each token reads its own list of cached rows.
#pragma once

#include "layers/mixers/span_softmax.h"
#include "layers/operations/parts.h"

namespace moe {

class ListedAttention {
 public:
  // A row has a key for each KV head. Offsets and strides count values.
  struct Shape {
    int heads;
    int kv_heads;
    int key_size;
    int value_offset;  // from the head's key, which the value may overlap
    int value_size;
    int query_stride;
    int output_stride;
  };
  struct Lists {
    FunctionRef<int(int row)> length;
    FunctionRef<const uint8_t*(int row, int index)> at;
  };

  ListedAttention(const Parts& parts, const Shape& shape, const Vector* sinks);

  void take_scratch(Arena& arena);
  // The queries are of no use afterwards, and a head's output may take the place of its query.
  void attend(const Compute& compute, int rows, const Rows& queries, const Lists& lists,
              const Rows& outputs) const;

 private:
  struct Task {
    int row;
    int kv_head;
    int first_head;
    int queries;
  };

  Task task_of(int index) const;

  const Limits& limits_;
  const kernels::KvFormat& kv_;
  Shape shape_;
  int group_size_;
  int tasks_per_group_;
  SpanSoftmax softmax_;
  float* scratch_ = nullptr;
};

// For each thread: a list's scores, and then its kernel's scratch.
inline constexpr size_t kListScoreFloats = kernels::kSpanTokens * kernels::kListQueries;
inline constexpr size_t kListThreadFloats =
    kListScoreFloats + kernels::kListScratchFloats + kFloatsBetweenThreads;

}  // namespace moe
