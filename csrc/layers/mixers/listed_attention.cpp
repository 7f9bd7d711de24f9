#include "layers/mixers/listed_attention.h"

#include <algorithm>

namespace moe {

using kernels::kListQueries;
using kernels::kSpanTokens;

ListedAttention::ListedAttention(const Parts& parts, const Shape& shape, const Vector* sinks)
    : limits_(parts.limits),
      kv_(parts.kv),
      shape_(shape),
      group_size_(shape.heads / shape.kv_heads),
      tasks_per_group_((group_size_ - 1) / kListQueries + 1),
      softmax_(kv_, shape.value_size, kListQueries, sinks) {
  whole_groups(shape.key_size, "the size of a cached key");
}

void ListedAttention::take_scratch(Arena& arena) {
  scratch_ = arena.take<float>(limits_.threads * kListThreadFloats);
  softmax_.take_scratch(arena, limits_);
}

ListedAttention::Task ListedAttention::task_of(int index) const {
  const int first = index % tasks_per_group_ * kListQueries;
  const int group = index / tasks_per_group_;
  const int kv_head = group % shape_.kv_heads;
  return {group / shape_.kv_heads, kv_head, kv_head * group_size_ + first,
          std::min(kListQueries, group_size_ - first)};
}

void ListedAttention::attend(const Compute& compute, int rows, const Rows& queries,
                             const Lists& lists, const Rows& outputs) const {
  const size_t head_bytes =
      kv_.row_bytes(std::max(shape_.key_size, shape_.value_offset + shape_.value_size));
  encode_queries(compute, kv_, rows, queries, {shape_.heads, shape_.key_size, shape_.query_stride});
  const auto extent = [&](int index) {
    const Task task = task_of(index);
    return SpanSoftmax::Extent{0, (lists.length(task.row) - 1) / kSpanTokens + 1, task.queries};
  };
  const auto attend = [&](int index, int span, int thread, float* partials) {
    const Task task = task_of(index);
    const float* heads[kListQueries];
    for (int q = 0; q < task.queries; ++q) {
      heads[q] = queries[task.row] + (task.first_head + q) * shape_.query_stride;
    }
    const uint8_t* cached[kSpanTokens];
    const int count = std::min(kSpanTokens, lists.length(task.row) - span * kSpanTokens);
    for (int i = 0; i < count; ++i) {
      cached[i] = lists.at(task.row, span * kSpanTokens + i) + task.kv_head * head_bytes;
    }
    float* scores = scratch_ + thread * kListThreadFloats;
    kv_.attend_list(
        {heads, task.queries, cached, count, shape_.key_size, scores, scores + kListScoreFloats},
        shape_.value_offset, shape_.value_size, partials);
  };
  const auto head = [&](int index, int query) {
    const Task task = task_of(index);
    const int number = task.first_head + query;
    return SpanSoftmax::Head{number, outputs[task.row] + number * shape_.output_stride};
  };
  softmax_.run(compute, {rows * shape_.kv_heads * tasks_per_group_, extent, attend, head});
}

}  // namespace moe
