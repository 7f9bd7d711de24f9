// How work is divided among many threads. None of this needs that many cores.
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <set>

#include "check.h"
#include "layers/mixers/span_softmax.h"
#include "platform/memory.h"

namespace moe::tests {
namespace {

constexpr int kManyThreads = 32;

// Holds each thread that arrives until `count` different ones have.
class Meeting {
 public:
  explicit Meeting(size_t count) : count_(count) {}

  void arrive(int thread) {
    std::unique_lock lock(mutex_);
    threads_.insert(thread);
    changed_.notify_all();
    const auto is_over = [&] { return given_up_ || threads_.size() >= count_; };
    if (!changed_.wait_for(lock, std::chrono::seconds(60), is_over)) given_up_ = true;
  }
  bool took_place() const { return !given_up_ && threads_.size() == count_; }

 private:
  size_t count_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<int> threads_;
  bool given_up_ = false;
};

void test_every_piece_runs_once(int threads) {
  ThreadPool pool(threads);
  for (const int pieces : {0, 1, 2, threads - 1, threads, 3, threads + 1, 1000, 2}) {
    std::vector<int> runs(pieces);
    pool.run(pieces, [&](int piece, int /*thread*/) { ++runs[piece]; });
    check(runs == std::vector<int>(pieces, 1), "each piece of a job runs once");
    if (pieces % 2 == 1) pool.rest();
  }
}

void test_a_job_wakes_a_thread_for_each_piece() {
  for (const int pieces : {3, kManyThreads}) {
    ThreadPool pool(kManyThreads);
    Meeting meeting(pieces);
    std::atomic<bool> woke_too_many = false;
    pool.run(pieces, [&](int /*piece*/, int thread) {
      if (thread >= pieces) woke_too_many = true;
      meeting.arrive(thread);
    });
    check(meeting.took_place() && !woke_too_many, "a job wakes one thread for each piece");
  }
}

// Each KV head of a session is a task.
std::vector<int> spans_of_tasks(const std::vector<int>& sessions, int kv_heads) {
  std::vector<int> tasks;
  for (const int spans : sessions) tasks.insert(tasks.end(), kv_heads, spans);
  return tasks;
}

// The spans that the busiest thread attends to, if all are equally fast and steal as the pool's do.
int busiest(const SpanSplit& split, int round) {
  const int pieces = split.pieces(round);
  std::vector<std::pair<int, int>> shares;
  shares.reserve(kManyThreads);
  const auto boundary = [&](int share) {
    return (share * pieces + kManyThreads - 1) / kManyThreads;
  };
  for (int share = 0; share < kManyThreads; ++share)
    shares.emplace_back(boundary(share), boundary(share + 1));
  std::vector<int> loads(kManyThreads);
  for (int done = 0; done < pieces; ++done) {
    const auto thread = std::min_element(loads.begin(), loads.end()) - loads.begin();
    auto share = thread;
    while (shares[share].first == shares[share].second) share = (share + 1) % kManyThreads;
    const auto piece =
        split.piece(round, share == thread ? shares[share].first++ : --shares[share].second);
    loads[thread] += piece.end_span - piece.first_span;
  }
  return *std::max_element(loads.begin(), loads.end());
}

void test_no_thread_gets_much_more_than_its_share(int long_spans, int others, int other_spans,
                                                  int kv_heads) {
  std::vector<int> sessions(others, other_spans);
  sessions.insert(sessions.begin() + others / 2, long_spans);
  const std::vector<int> tasks = spans_of_tasks(sessions, kv_heads);
  const auto extent = [&](int task) { return SpanSplit::Extent{0, tasks[task], 1}; };
  std::vector<SpanSplit::LongTask> room(SpanSplit::kTasksPerThread * kManyThreads);
  const SpanSplit split(static_cast<int>(tasks.size()), extent, kManyThreads, room.data());

  int taken = 0;
  std::vector<int> attended(tasks.size());
  for (int round = 0; round < split.rounds(); ++round) {
    taken += busiest(split, round);
    for (int index = 0; index < split.pieces(round); ++index) {
      const SpanSplit::Piece piece = split.piece(round, index);
      attended[piece.task] += piece.end_span - piece.first_span;
    }
  }
  const double share = std::accumulate(tasks.begin(), tasks.end(), 0.0) / kManyThreads;
  check(attended == tasks, "the pieces hold every span once");
  check(taken <= 1.25 * share + 1, "the busiest thread takes " + std::to_string(taken) +
                                       " spans of a share of " + std::to_string(share));
}

void test_all_threads_work_on_a_long_session() {
  std::vector<int> sessions(63, 1);
  sessions.push_back(64);
  const std::vector<int> tasks = spans_of_tasks(sessions, 4);
  SpanSoftmax softmax(*find_kv_format(*kernels::available()[0], "f32"), kernels::kRowGroup, 1,
                      nullptr);
  const platform::Memory memory(size_t{1} << 20);
  Arena arena(memory.data());
  softmax.take_scratch(arena, {kernels::kRowGroup, 1, kManyThreads});

  Meeting meeting(kManyThreads);
  std::vector<float> outputs(tasks.size() * kernels::kRowGroup);
  const auto extent = [&](int task) { return SpanSplit::Extent{0, tasks[task], 1}; };
  // Every span has the same weight, and its number for a value.
  const auto attend = [&](int task, int span, int thread, float* partial) {
    if (tasks[task] > 1) meeting.arrive(thread);
    std::fill_n(partial, kernels::kRowGroup, static_cast<float>(span));
    partial[kernels::kRowGroup] = 0;
    partial[kernels::kRowGroup + 1] = 1;
  };
  const auto head = [&](int task, int /*query*/) {
    return SpanSoftmax::Head{0, &outputs[task * kernels::kRowGroup]};
  };
  ThreadPool pool(kManyThreads);
  softmax.run({*kernels::available().front(), pool},
              {static_cast<int>(tasks.size()), extent, attend, head});
  check(meeting.took_place(), "32 threads attend to one long session at once");
  check(outputs.front() == 0 && outputs.back() == 31.5F, "its spans are all merged");
}

}  // namespace

void test_threads() {
  for (const int threads : {1, 7, kManyThreads, 70}) test_every_piece_runs_once(threads);
  test_a_job_wakes_a_thread_for_each_piece();
  for (const int kv_heads : {1, 4, 8}) {
    for (const int long_spans : {16, 128, 512}) {
      for (const int others : {0, 7, 63}) {
        for (const int other_spans : {1, 8}) {
          test_no_thread_gets_much_more_than_its_share(long_spans, others, other_spans, kv_heads);
        }
      }
    }
  }
  test_all_threads_work_on_a_long_session();
}

}  // namespace moe::tests
