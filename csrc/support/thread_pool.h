// Runs the pieces of one job on several threads, the caller's among them.
//
// Each thread starts on its own contiguous share, which keeps its reads of weights sequential, and
// then steals from the far end of the others'. A job ends when its pieces are done, not when every
// thread has shown up, so a thread that has been preempted outside a piece delays nobody. A job
// wakes no more threads than it has pieces.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/cores.h"
#include "support/function_ref.h"

namespace moe {

class ThreadPool {
 public:
  using Job = FunctionRef<void(int piece, int thread)>;

  // The other threads keep to `cores`, if it has any.
  explicit ThreadPool(int threads, const platform::PerformanceCores& cores = {});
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
    std::atomic<uint32_t> generation{0};  // of the last job that wanted this share's thread
    // Not std::atomic's own wait: without futexes, as on Windows, GCC 12's can miss a wake.
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable woken;

    void notify();
  };
  static constexpr int kSharesPerWord = 64;

  void wait(int thread, FunctionRef<bool()> ready);
  void wake(int threads);
  int claim(int share, bool from_front);
  void take_part(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const Job* job_ = nullptr;  // read only by a thread that holds one of its pieces
  uint32_t generation_ = 0;
  // A bit for each share with pieces left, so that a thief need not read every share's cache line.
  std::vector<std::atomic<uint64_t>> unclaimed_;
  alignas(128) std::atomic<bool> stopping_{false};
  std::atomic<bool> resting_{false};
  alignas(128) std::atomic<int> sleepers_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace moe
