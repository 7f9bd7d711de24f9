#include "layers/mixers/paged_cache.h"

#include <algorithm>

namespace moe {
namespace {

using kernels::kPageTokens;
using kernels::kSpanTokens;

// Enough to reuse each page of the cache many times, and few enough that the scores stay in L1.
constexpr int kTaskQueries = 24;
constexpr size_t kThreadFloats = size_t{kTaskQueries} * kSpanTokens + kFloatsBetweenThreads;

size_t take_heads(const Parts& parts, const PagedCache::Shape& shape) {
  if (shape.head_size % parts.kv.head_size_step != 0) {
    throw Error(MOE_UNSUPPORTED, "kv_dtype=\"" + std::string(parts.kv.name) +
                                     "\" needs heads whose size is a multiple of " +
                                     std::to_string(parts.kv.head_size_step) + ", not " +
                                     std::to_string(shape.head_size));
  }
  const kernels::HeadLayout layout = parts.kv.head_layout(shape.head_size);
  size_t first = SIZE_MAX;
  for (int head = 0; head < shape.kv_heads; ++head) {
    for (const kernels::HeadPart& part : layout.parts) {
      const Slots slots{.runs = static_cast<size_t>(part.runs),
                        .slot_bytes = static_cast<size_t>(part.slot_bytes),
                        .interleaved = part.interleaved};
      if (part.runs > 0) first = std::min(first, parts.state.take_slots(slots, shape.window));
    }
  }
  return first;
}

}  // namespace

PagedCache::PagedCache(const Parts& parts, const Shape& shape, const Vector* sinks)
    : limits_(parts.limits),
      kv_(parts.kv),
      shape_(shape),
      origin_(parts.origin),
      group_size_(shape.heads / shape.kv_heads),
      head_bytes_(kv_.head_layout(shape.head_size).bytes()),
      page_offset_(take_heads(parts, shape)),
      sinks_(sinks),
      softmax_(kv_, shape.head_size, kTaskQueries, sinks) {}

void PagedCache::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  tasks_ = arena.take<Task>(tokens * shape_.kv_heads * (group_size_ / kTaskQueries + 1));
  scores_ = arena.take<float>(limits_.threads * kThreadFloats);
  softmax_.take_scratch(arena, limits_);
}

void PagedCache::store(const Place& place, const float* keys, const float* values) const {
  const int size = shape_.head_size;
  uint8_t* page = place.sequence->pages(shape_.window > 0)[place.position / kPageTokens];
  for (int head = 0; head < shape_.kv_heads; ++head) {
    kv_.store(keys + head * size, values + head * size, size, place.position % kPageTokens,
              page + page_offset_ + head * head_bytes_);
  }
}

int PagedCache::plan(const Batch& batch) const {
  int count = 0;
  for (const Segment& segment : batch.segments) {
    const int queries = segment.rows * group_size_;
    for (int head = 0; head < shape_.kv_heads; ++head) {
      for (int first = 0; first < queries; first += kTaskQueries) {
        tasks_[count++] = {&segment, head, first, std::min(kTaskQueries, queries - first),
                           batch.sees_ahead};
      }
    }
  }
  return count;
}

PagedCache::Query PagedCache::query_of(const Task& task, int query) const {
  const int token = (task.first_query + query) / group_size_;
  const int end = task.segment->first_position + token + 1;
  return {task.segment->first_row + token,
          task.kv_head * group_size_ + (task.first_query + query) % group_size_,
          {std::max(shape_.window == 0 ? 0 : end - shape_.window, origin_),
           task.sees_ahead ? task.segment->first_position + task.segment->rows : end}};
}

void PagedCache::attend_span(const Task& task, int span, const Rows& queries, int thread,
                             float* partials) const {
  const float* heads[kTaskQueries];
  kernels::Visible visible[kTaskQueries];
  const auto within = [&](int position) {
    return std::clamp(position - span * kSpanTokens, 0, kSpanTokens);
  };
  for (int q = 0; q < task.queries; ++q) {
    const Query query = query_of(task, q);
    heads[q] = queries[query.row] + query.head * shape_.query_stride;
    visible[q] = {within(query.visible.first), within(query.visible.end)};
  }
  const auto pages =
      task.segment->sequence->pages(shape_.window > 0).subspan(span * kSpanTokens / kPageTokens);
  kv_.attend({
      .queries = heads,
      .visible = visible,
      .query_count = task.queries,
      .head_size = shape_.head_size,
      .pages = pages.data(),
      .page_count = static_cast<int>(pages.size()),
      .head_offset = page_offset_ + task.kv_head * head_bytes_,
      .scores = scores_ + thread * kThreadFloats,
      .partials = partials,
  });
}

void PagedCache::attend(const Compute& compute, const Batch& batch, const Rows& queries,
                        const Rows& outputs) const {
  encode_queries(compute, kv_, batch.rows(), queries,
                 {shape_.heads, shape_.head_size, shape_.query_stride});
  const auto extent = [&](int index) {
    const Task& task = tasks_[index];
    return SpanSoftmax::Extent{query_of(task, 0).visible.first / kSpanTokens,
                               (query_of(task, task.queries - 1).visible.end - 1) / kSpanTokens + 1,
                               task.queries};
  };
  const auto attend = [&](int task, int span, int thread, float* partials) {
    attend_span(tasks_[task], span, queries, thread, partials);
  };
  const auto head = [&](int task, int index) {
    const Query query = query_of(tasks_[task], index);
    return SpanSoftmax::Head{query.head, outputs[query.row] + query.head * shape_.head_size};
  };
  softmax_.run(compute, {plan(batch), extent, attend, head});
}

}  // namespace moe
