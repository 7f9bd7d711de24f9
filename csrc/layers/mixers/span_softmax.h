// Shares attention out among threads, and joins its spans into one softmax.
//
// A task is some queries that read the same keys. Its spans are merged in order whether one thread
// ran them all or many did.
#pragma once

#include "layers/operations/block.h"
#include "weights/matrix.h"

namespace moe {

class SpanSoftmax {
 public:
  struct Extent {
    int first_span;
    int end_span;
    int queries;
  };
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
  SpanSoftmax(int value_size, int task_queries, const Vector* sinks);

  void take_scratch(Arena& arena, const Limits& limits);
  void run(const Compute& compute, const Work& work) const;

 private:
  float* slot(int index) const { return partials_ + index * task_floats_; }
  void start(const Work& work, int task, float* totals) const;
  void merge(const Compute& compute, int queries, float* totals, const float* partials) const;
  void finish(const Work& work, int task, const float* totals) const;
  void run_by_task(const Compute& compute, const Work& work) const;
  void run_by_span(const Compute& compute, const Work& work, int spans) const;

  int value_size_;
  const Vector* sinks_;
  size_t query_floats_;
  size_t task_floats_;
  float* partials_ = nullptr;
  int slots_ = 0;
};

}  // namespace moe
