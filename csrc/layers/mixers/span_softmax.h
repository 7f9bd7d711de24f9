// Runs the pieces of attention on the pool, and joins its spans into one softmax.
//
// A task's spans are merged in order whether one thread ran them all or many did.
#pragma once

#include "layers/mixers/span_split.h"
#include "layers/operations/block.h"
#include "weights/matrix.h"

namespace moe {

// A core prefetches past the end of what it reads, and would keep taking lines from its neighbour.
inline constexpr size_t kFloatsBetweenThreads = 1024;

// Where a row has its queries.
struct QueryHeads {
  int count;
  int size;
  int stride;
};

// Puts queries, in place, in the form in which the cache's kernels score them.
void encode_queries(const Compute& compute, const kernels::KvFormat& kv, int rows,
                    const Rows& queries, const QueryHeads& heads);

class SpanSoftmax {
 public:
  using Extent = SpanSplit::Extent;
  struct Head {
    int number;
    float* output;
  };
  struct Work {
    int tasks;
    FunctionRef<Extent(int task)> extent;
    FunctionRef<void(int task, int span, int thread, float* partials)> attend;
    FunctionRef<Head(int task, int query)> head;
  };

  // `sinks`, if there are any, give each head one more score that carries no value.
  SpanSoftmax(const kernels::KvFormat& kv, int value_size, int task_queries, const Vector* sinks);

  void take_scratch(Arena& arena, const Limits& limits);
  void run(const Compute& compute, const Work& work) const;

 private:
  void start(const Work& work, int task, int query, float* total) const;
  void finish(const Work& work, int task, int query, float* total) const;
  void run_whole(const Compute& compute, const Work& work, int task, int thread) const;
  void merge_round(const Compute& compute, const Work& work, const SpanSplit& split,
                   int round) const;

  const kernels::KvFormat& kv_;
  int value_size_;
  const Vector* sinks_;
  size_t query_floats_;
  size_t task_floats_;
  // Each of these has task_floats_ for each of its items.
  float* thread_partials_ = nullptr;  // two for each thread
  float* long_totals_ = nullptr;
  float* slots_ = nullptr;
  SpanSplit::LongTask* long_tasks_ = nullptr;
};

}  // namespace moe
