#include "layers/mixers/span_softmax.h"

#include <algorithm>
#include <cmath>

namespace moe {
namespace {

// With fewer tasks than this for each thread, threads share out spans as well.
constexpr int kTasksPerThread = 4;
constexpr int kSlotsPerThread = 5 * kTasksPerThread;

}  // namespace

SpanSoftmax::SpanSoftmax(int value_size, int task_queries, const Vector* sinks)
    : value_size_(value_size),
      sinks_(sinks),
      query_floats_(kernels::partial_floats(value_size)),
      task_floats_(task_queries * query_floats_) {}

void SpanSoftmax::take_scratch(Arena& arena, const Limits& limits) {
  slots_ = kSlotsPerThread * limits.threads;
  partials_ = arena.take<float>(slots_ * task_floats_);
}

void SpanSoftmax::start(const Work& work, int task, float* totals) const {
  const int width = kernels::padded(value_size_);
  for (int q = 0, count = work.extent(task).queries; q < count; ++q, totals += query_floats_) {
    std::fill_n(totals, width, 0.0F);
    totals[width] = sinks_ != nullptr ? sinks_->values[work.head(task, q).number] : -INFINITY;
    totals[width + 1] = sinks_ != nullptr ? 1 : 0;
  }
}

void SpanSoftmax::merge(const Compute& compute, int queries, float* totals,
                        const float* partials) const {
  for (size_t at = 0; at < queries * query_floats_; at += query_floats_) {
    compute.kernels.merge_partial(totals + at, partials + at, value_size_);
  }
}

void SpanSoftmax::finish(const Work& work, int task, const float* totals) const {
  for (int q = 0, count = work.extent(task).queries; q < count; ++q, totals += query_floats_) {
    const float inverse = 1 / totals[kernels::padded(value_size_) + 1];
    std::transform(totals, totals + value_size_, work.head(task, q).output,
                   [inverse](float value) { return value * inverse; });
  }
}

void SpanSoftmax::run_by_task(const Compute& compute, const Work& work) const {
  compute.pool.run(work.tasks, [&](int task, int thread) {
    const Extent extent = work.extent(task);
    float* totals = slot(2 * thread);
    start(work, task, totals);
    for (int span = extent.first_span; span < extent.end_span; ++span) {
      work.attend(task, span, thread, slot(2 * thread + 1));
      merge(compute, extent.queries, totals, slot(2 * thread + 1));
    }
    finish(work, task, totals);
  });
}

// In rounds of as many spans as there are slots for. The first slots are the tasks' totals.
void SpanSoftmax::run_by_span(const Compute& compute, const Work& work, int spans) const {
  for (int done = 0; done < spans;) {
    const int count = std::min(slots_ / work.tasks - 1, spans - done);
    compute.pool.run(work.tasks * count, [&](int piece, int thread) {
      const Extent extent = work.extent(piece / count);
      const int span = extent.first_span + done + piece % count;
      if (span < extent.end_span)
        work.attend(piece / count, span, thread, slot(work.tasks + piece));
    });
    compute.pool.run(work.tasks, [&](int task, int /*thread*/) {
      const Extent extent = work.extent(task);
      if (done == 0) start(work, task, slot(task));
      for (int i = 0; i < count && extent.first_span + done + i < extent.end_span; ++i) {
        merge(compute, extent.queries, slot(task), slot(work.tasks + task * count + i));
      }
      if (done + count == spans) finish(work, task, slot(task));
    });
    done += count;
  }
}

void SpanSoftmax::run(const Compute& compute, const Work& work) const {
  int spans = 1;
  if (compute.pool.size() > 1 && work.tasks < kTasksPerThread * compute.pool.size()) {
    for (int task = 0; task < work.tasks; ++task) {
      spans = std::max(spans, work.extent(task).end_span - work.extent(task).first_span);
    }
  }
  if (spans > 1) {
    run_by_span(compute, work, spans);
  } else {
    run_by_task(compute, work);
  }
}

}  // namespace moe
