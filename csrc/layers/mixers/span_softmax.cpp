#include "layers/mixers/span_softmax.h"

#include <algorithm>
#include <cmath>

namespace moe {

void encode_queries(const Compute& compute, const kernels::KvFormat& kv, int rows,
                    const Rows& queries, const QueryHeads& heads) {
  if (kv.encode_query == nullptr) return;
  compute.pool.for_rows(rows, [&](int row) {
    for (int head = 0; head < heads.count; ++head) {
      kv.encode_query(queries[row] + head * heads.stride, heads.size);
    }
  });
}

SpanSoftmax::SpanSoftmax(const kernels::KvFormat& kv, int value_size, int task_queries,
                         const Vector* sinks)
    : kv_(kv),
      value_size_(value_size),
      sinks_(sinks),
      query_floats_(kernels::partial_floats(value_size)),
      task_floats_(task_queries * query_floats_) {}

void SpanSoftmax::take_scratch(Arena& arena, const Limits& limits) {
  const size_t threads = limits.threads;
  thread_partials_ = arena.take<float>(threads * (2 * task_floats_ + kFloatsBetweenThreads));
  long_totals_ = arena.take<float>(SpanSplit::kTasksPerThread * threads * task_floats_);
  slots_ = arena.take<float>(SpanSplit::kSlotsPerThread * threads * task_floats_);
  long_tasks_ = arena.take<SpanSplit::LongTask>(SpanSplit::kTasksPerThread * threads);
}

void SpanSoftmax::start(const Work& work, int task, int query, float* total) const {
  const int width = kernels::padded(value_size_);
  std::fill_n(total, width, 0.0F);
  total[width] = sinks_ != nullptr ? sinks_->values[work.head(task, query).number] : -INFINITY;
  total[width + 1] = sinks_ != nullptr ? 1 : 0;
}

void SpanSoftmax::finish(const Work& work, int task, int query, float* total) const {
  if (kv_.decode_output != nullptr) kv_.decode_output(total, kernels::padded(value_size_));
  const float inverse = 1 / total[kernels::padded(value_size_) + 1];
  std::transform(total, total + value_size_, work.head(task, query).output,
                 [inverse](float value) { return value * inverse; });
}

void SpanSoftmax::run_whole(const Compute& compute, const Work& work, int task, int thread) const {
  const Extent extent = work.extent(task);
  float* totals = thread_partials_ + thread * (2 * task_floats_ + kFloatsBetweenThreads);
  float* partials = totals + task_floats_;
  for (int q = 0; q < extent.queries; ++q) start(work, task, q, totals + q * query_floats_);
  for (int span = extent.first_span; span < extent.end_span; ++span) {
    work.attend(task, span, thread, partials);
    compute.kernels.merge_partials(totals, partials, extent.queries, value_size_);
  }
  for (int q = 0; q < extent.queries; ++q) finish(work, task, q, totals + q * query_floats_);
}

// One piece for each query, since a round may hold the spans of only one task.
void SpanSoftmax::merge_round(const Compute& compute, const Work& work, const SpanSplit& split,
                              int round) const {
  int queries = 0;
  for (const auto& each : split.long_tasks()) queries = std::max(queries, each.extent.queries);
  const auto tasks = static_cast<int>(split.long_tasks().size());
  compute.pool.run(tasks * queries, [&](int piece, int /*thread*/) {
    const SpanSplit::LongTask& owner = split.long_tasks()[piece / queries];
    const int query = piece % queries;
    if (query >= owner.extent.queries) return;
    float* total = long_totals_ + piece / queries * task_floats_ + query * query_floats_;
    const int64_t end = std::min(owner.end(), split.end(round));
    for (int64_t number = std::max(owner.first, split.first(round)); number < end; ++number) {
      if (number == owner.first) start(work, owner.task, query, total);
      const float* partials = slots_ + (number - split.first(round)) * task_floats_;
      compute.kernels.merge_partials(total, partials + query * query_floats_, 1, value_size_);
      if (number + 1 == owner.end()) finish(work, owner.task, query, total);
    }
  });
}

void SpanSoftmax::run(const Compute& compute, const Work& work) const {
  const SpanSplit split(work.tasks, work.extent, compute.pool.size(), long_tasks_);
  for (int round = 0; round < split.rounds(); ++round) {
    compute.pool.run(split.pieces(round), [&](int index, int thread) {
      const SpanSplit::Piece piece = split.piece(round, index);
      if (piece.slot < 0) {
        run_whole(compute, work, piece.task, thread);
      } else if (piece.first_span < piece.end_span) {
        work.attend(piece.task, piece.first_span, thread, slots_ + piece.slot * task_floats_);
      }
    });
    merge_round(compute, work, split, round);
  }
}

}  // namespace moe
