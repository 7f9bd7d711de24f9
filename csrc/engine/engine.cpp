#include "engine/engine.h"

#include <algorithm>
#include <chrono>

#include "platform/thread.h"

namespace moe {
namespace {

const kernels::Kernels& choose_kernels(const char* isa) {
  const kernels::Kernels* table =
      isa == nullptr ? kernels::available().front() : kernels::find_kernels(isa);
  if (table == nullptr) {
    throw Error(MOE_BACKEND_FAILED, std::string("this CPU or build cannot run ") + isa);
  }
  return *table;
}

}  // namespace

Engine::Engine(const moe_engine_options& options)
    : kernels_(choose_kernels(options.isa)),
      threads_(options.threads),
      budget_(std::make_shared<Budget>(options.memory_bytes)),
      events_(std::make_shared<Events>(options.wake_socket)) {
  require(threads_ >= 1 && threads_ <= 1024, "threads must be from 1 to 1024");
  platform::PerformanceCores cores = platform::performance_cores();
  if (threads_ > cores.count) cores = {};  // whoever asks for more threads wants the others too
  pool_.emplace(threads_, cores);
  thread_ = std::thread([this, cores] {
    platform::keep_to(cores);
    serve();
  });
}

void Engine::post(Task task, Lane lane, const std::atomic<float>* weight) {
  const std::lock_guard lock(mutex_);
  require(!stopping_, "the engine has stopped");
  tasks_.push_back({std::move(task), lane, weight, TimeShares::Clock::now()});
  changed_.notify_one();
}

void Engine::dispose(std::shared_ptr<void> object) noexcept {
  const std::lock_guard lock(mutex_);
  if (stopped_) {
    object.reset();  // with no engine thread, the lock keeps releases apart
    return;
  }
  try {
    tasks_.push_back({[held = std::move(object)](const Compute&) { return false; }});
    changed_.notify_one();
  } catch (const std::bad_alloc&) {
    // The reference has been dropped here instead.
  }
}

void Engine::stop() {
  {
    const std::lock_guard lock(mutex_);
    if (stopping_.exchange(true)) return;
    changed_.notify_one();
  }
  thread_.join();
  pool_.reset();
  events_->disconnect();
  const std::lock_guard lock(mutex_);
  started_.clear();
  tasks_.clear();
  stopped_ = true;
}

// Gives the end of `started_` if the lane is empty.
Engine::WorkIterator Engine::next_in(Lane lane) {
  auto next = started_.end();
  for (auto work = started_.begin(); work != started_.end(); ++work) {
    const bool is_behind =
        next == started_.end() || work->weighted_seconds < next->weighted_seconds;
    if (work->lane == lane && is_behind) next = work;
  }
  return next;
}

Engine::WorkIterator Engine::start_posted_work() {
  const auto work = tasks_.begin();
  if (const auto peer = next_in(work->lane); peer != started_.end()) {
    work->weighted_seconds = peer->weighted_seconds;
  }
  if (work->lane == Lane::kQuick) shares_.on_quick_posted(work->posted);
  started_.splice(started_.end(), tasks_, work);  // which allocates nothing
  return work;
}

// Waits for work, or gives the end of `started_` once the engine stops.
Engine::WorkIterator Engine::next_work() {
  const auto quick = next_in(Lane::kQuick);
  const auto long_work = next_in(Lane::kLong);
  const auto none = started_.end();
  const auto has_news = [&] { return stopping_ || !tasks_.empty(); };
  std::unique_lock lock(mutex_);
  if (quick == none && long_work == none) {
    changed_.wait(lock, has_news);
  } else if (quick == none && TimeShares::Clock::now() < shares_.quick_expected_until()) {
    changed_.wait_until(lock, shares_.quick_expected_until(), has_news);
  }
  if (stopping_) return none;
  if (!tasks_.empty()) return start_posted_work();
  return long_work == none || (quick != none && shares_.quick_goes_next()) ? quick : long_work;
}

void Engine::serve() {
  platform::prepare_thread("moe-engine");
  const Compute compute{kernels_, *pool_};
  for (auto work = next_work(); work != started_.end(); work = next_work()) {
    const auto start = TimeShares::Clock::now();
    // Tasks report their own errors. One gets here only if reporting ran out of memory too.
    bool again = false;
    moe_message ignored;
    guarded(ignored, [&] { again = work->task(compute); });
    const auto end = TimeShares::Clock::now();
    const float weight = work->weight != nullptr ? work->weight->load() : 1;
    const Lane rival = work->lane == Lane::kQuick ? Lane::kLong : Lane::kQuick;
    shares_.charge(work->lane, start, end, weight, next_in(rival) != started_.end());
    work->weighted_seconds += TimeShares::Seconds(end - start).count() / weight;
    if (!again) started_.erase(work);
  }
}

}  // namespace moe
