// Runs the pieces of one job on several threads, the caller's among them.
//
// Each thread starts on its own contiguous share, which keeps its reads of weights sequential, and
// then steals from the far end of the others'. A job ends when its pieces are done, not when every
// thread has shown up, so a thread that has been preempted outside a piece delays nobody.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "support/function_ref.h"

namespace moe {

class ThreadPool {
 public:
  using Job = FunctionRef<void(int piece, int thread)>;

  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(shares_.size()); }

  // One caller at a time. The job must not throw.
  void run(int pieces, Job job);

  // Lets the other threads sleep at once, for a caller that is about to wait for something else.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

  // For light work on each of `count` rows, which is not worth sharing when they are few.
  template <class Body>
  void for_rows(int count, const Body& body) {
    constexpr int kRowsPerPiece = 4;
    run((count + kRowsPerPiece - 1) / kRowsPerPiece, [&](int piece, int /*thread*/) {
      const int first = piece * kRowsPerPiece;
      for (int row = first; row < count && row < first + kRowsPerPiece; ++row) body(row);
    });
  }

 private:
  // Without the alignment, Clang calls libatomic for operations on a Range.
  struct alignas(8) Range {
    int32_t next;
    int32_t end;
  };
  struct alignas(128) Share {
    std::atomic<Range> range{Range{0, 0}};
  };

  int claim(int share, bool from_front);
  void take_part(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const Job* job_ = nullptr;  // read only by a thread that holds one of its pieces
  alignas(128) std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> resting_{false};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace moe
