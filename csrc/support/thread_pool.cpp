#include "support/thread_pool.h"

#include <chrono>

#include "platform/thread.h"

namespace moe {
namespace {

// Jobs follow each other within microseconds, so a waiter spins first. Then it offers its core
// to whoever wants it, and at last it sleeps.
template <class Value, class Ready>
void await(const std::atomic<Value>& value, const std::atomic<bool>& resting, Ready ready) {
  constexpr int kSpins = 1000;
  constexpr auto kPatience = std::chrono::microseconds(500);
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready(value.load())) return;
    platform::relax();
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (Value seen = value.load(); !ready(seen); seen = value.load()) {
    if (!resting.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    } else {
      value.wait(seen);
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int pieces, Job job) {
  if (pieces <= 1 || size() == 1) {
    for (int piece = 0; piece < pieces; ++piece) job(piece, 0);
    return;
  }
  job_ = &job;
  resting_.store(false, std::memory_order_relaxed);
  unfinished_.store(pieces, std::memory_order_relaxed);
  const auto boundary = [&](int64_t share) {
    return static_cast<int32_t>((share * pieces + size() - 1) / size());
  };
  for (int share = 0; share < size(); ++share) {
    shares_[share].range.store({boundary(share), boundary(share + 1)}, std::memory_order_release);
  }
  ++generation_;
  generation_.notify_all();
  take_part(0);
  await(unfinished_, resting_, [](int count) { return count == 0; });
}

int ThreadPool::claim(int share, bool from_front) {
  std::atomic<Range>& range = shares_[share].range;
  for (Range seen = range.load(); seen.next < seen.end;) {
    const Range rest = from_front ? Range{seen.next + 1, seen.end} : Range{seen.next, seen.end - 1};
    if (range.compare_exchange_weak(seen, rest)) return from_front ? seen.next : rest.end;
  }
  return -1;
}

void ThreadPool::take_part(int thread) {
  int finished = 0;
  for (int distance = 0; distance < size(); ++distance) {
    const int share = (thread + distance) % size();
    for (int piece = 0; (piece = claim(share, distance == 0)) >= 0; ++finished) {
      (*job_)(piece, thread);
    }
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  platform::prepare_thread("moe-compute");
  for (uint32_t served = 0;;) {
    await(generation_, resting_, [&](uint32_t generation) { return generation != served; });
    served = generation_.load();
    if (stopping_) return;
    take_part(thread);
  }
}

}  // namespace moe
