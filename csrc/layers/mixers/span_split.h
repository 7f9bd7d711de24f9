// Divides attention into pieces of work by its length.
//
// A task is some queries that read the same keys. Most tasks are one piece each. A task that is
// long beside a thread's share of all the work is one piece for each span. Their results wait in
// slots until they are merged, so these pieces go in rounds of as many as there are slots.
#pragma once

#include <algorithm>
#include <span>

#include "support/function_ref.h"

namespace moe {

class SpanSplit {
 public:
  // A whole task is at most this part of a thread's share, which bounds the long tasks too.
  static constexpr int kTasksPerThread = 4;
  static constexpr int kSlotsPerThread = 14;

  struct Extent {
    int first_span;
    int end_span;
    int queries;

    int spans() const { return end_span - first_span; }
  };
  // Numbered in order over all long tasks, its spans start at `first`.
  struct LongTask {
    int task;
    Extent extent;
    int64_t first;

    int64_t end() const { return first + extent.spans(); }
  };
  struct Piece {
    int task;
    int first_span;
    int end_span;
    int slot;  // -1 for a whole task
  };

  // `room` holds kTasksPerThread for each thread.
  SpanSplit(int tasks, FunctionRef<Extent(int task)> extent, int threads, LongTask* room)
      : tasks_(tasks),
        extent_(extent),
        slots_(kSlotsPerThread * threads),
        long_tasks_(room, size_t{0}) {
    if (threads == 1) return;
    int64_t total = 0;
    for (int task = 0; task < tasks; ++task) total += extent(task).spans();
    most_whole_spans_ = std::max<int64_t>(1, total / (kTasksPerThread * threads));
    size_t count = 0;
    for (int task = 0; task < tasks; ++task) {
      const Extent whole = extent(task);
      if (whole.spans() <= most_whole_spans_) continue;
      room[count++] = {task, whole, long_spans_};
      long_spans_ += whole.spans();
    }
    long_tasks_ = {room, count};
  }

  int rounds() const {
    return static_cast<int>(std::max<int64_t>(0, long_spans_ - 1) / slots_) + 1;
  }
  // The numbers of the long tasks' spans that a round takes.
  int64_t first(int round) const { return int64_t{round} * slots_; }
  int64_t end(int round) const { return std::min(first(round + 1), long_spans_); }
  std::span<const LongTask> long_tasks() const { return long_tasks_; }

  // The first round has the whole tasks too.
  int pieces(int round) const {
    return whole_pieces(round) + static_cast<int>(end(round) - first(round));
  }

  // In place of a long task, the first round has a piece with no spans.
  Piece piece(int round, int index) const {
    if (index < whole_pieces(round)) {
      const Extent whole = extent_(index);
      if (whole.spans() > most_whole_spans_) return {index, 0, 0, 0};
      return {index, whole.first_span, whole.end_span, -1};
    }
    const int slot = index - whole_pieces(round);
    const int64_t number = first(round) + slot;
    const LongTask& owner =
        *std::partition_point(long_tasks_.begin(), long_tasks_.end(),
                              [&](const LongTask& each) { return each.end() <= number; });
    const int span = owner.extent.first_span + static_cast<int>(number - owner.first);
    return {owner.task, span, span + 1, slot};
  }

 private:
  int whole_pieces(int round) const {
    return round == 0 && tasks_ > static_cast<int>(long_tasks_.size()) ? tasks_ : 0;
  }

  int tasks_;
  FunctionRef<Extent(int task)> extent_;
  int slots_;
  std::span<const LongTask> long_tasks_;
  int64_t most_whole_spans_ = INT64_MAX;
  int64_t long_spans_ = 0;
};

}  // namespace moe
