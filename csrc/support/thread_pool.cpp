#include "support/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "platform/thread.h"

namespace moe {
namespace {

// Jobs follow each other within microseconds, so a waiter spins first. Then it offers its core
// to whoever wants it. Returns false when it is time to sleep.
bool comes_soon(const std::atomic<bool>& resting, FunctionRef<bool()> ready) {
  constexpr int kSpins = 1000;
  constexpr auto kPatience = std::chrono::microseconds(500);
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready()) return true;
    platform::relax();
  }
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!resting.load(std::memory_order_relaxed) && std::chrono::steady_clock::now() < deadline) {
    if (ready()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads, const platform::PerformanceCores& cores)
    : shares_(threads), unclaimed_((threads + kSharesPerWord - 1) / kSharesPerWord) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread, cores] {
        platform::prepare_thread("moe-compute");
        platform::keep_to(cores);
        serve(thread);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wake(size());
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Share::notify() {
  if (!asleep) return;
  const std::lock_guard lock(mutex);
  woken.notify_one();
}

void ThreadPool::wait(int thread, FunctionRef<bool()> ready) {
  if (comes_soon(resting_, ready)) return;
  Share& own = shares_[thread];
  std::unique_lock lock(own.mutex);
  own.asleep = true;
  ++sleepers_;
  own.woken.wait(lock, ready);
  --sleepers_;
  own.asleep = false;
}

void ThreadPool::wake(int threads) {
  ++generation_;
  for (int thread = 1; thread < threads; ++thread) {
    shares_[thread].generation.store(generation_, std::memory_order_release);
  }
  // A worker counts itself before it sleeps. So this sees it, or it sees the stores above.
  if (sleepers_.fetch_add(0) == 0) return;
  for (int thread = 1; thread < threads; ++thread) shares_[thread].notify();
}

void ThreadPool::run(int pieces, Job job) {
  const int threads = std::min(pieces, size());
  if (threads <= 1) {
    for (int piece = 0; piece < pieces; ++piece) job(piece, 0);
    return;
  }
  job_ = &job;
  if (resting_.load(std::memory_order_relaxed)) resting_.store(false, std::memory_order_relaxed);
  unfinished_.store(pieces, std::memory_order_relaxed);
  for (int first = 0; first < threads; first += kSharesPerWord) {
    const int missing = std::max(0, first + kSharesPerWord - threads);
    unclaimed_[first / kSharesPerWord].store(UINT64_MAX >> missing, std::memory_order_relaxed);
  }
  const auto boundary = [&](int64_t share) {
    return static_cast<int32_t>((share * pieces + threads - 1) / threads);
  };
  for (int share = 0; share < threads; ++share) {
    shares_[share].range.store({boundary(share), boundary(share + 1)}, std::memory_order_release);
  }
  wake(threads);
  take_part(0);
  wait(0, [&] { return unfinished_ == 0; });
}

int ThreadPool::claim(int share, bool from_front) {
  std::atomic<uint64_t>& word = unclaimed_[share / kSharesPerWord];
  const uint64_t bit = uint64_t{1} << share % kSharesPerWord;
  if (!from_front && (word.load(std::memory_order_relaxed) & bit) == 0) return -1;
  std::atomic<Range>& range = shares_[share].range;
  for (Range seen = range.load(); seen.next < seen.end;) {
    const Range rest = from_front ? Range{seen.next + 1, seen.end} : Range{seen.next, seen.end - 1};
    if (!range.compare_exchange_weak(seen, rest)) continue;
    if (rest.next == rest.end) word.fetch_and(~bit, std::memory_order_relaxed);
    return from_front ? seen.next : rest.end;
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
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) shares_[0].notify();
}

void ThreadPool::serve(int thread) {
  const Share& own = shares_[thread];
  for (uint32_t served = 0;;) {
    wait(thread, [&] { return own.generation != served; });
    served = own.generation;
    if (stopping_) return;
    take_part(thread);
  }
}

}  // namespace moe
