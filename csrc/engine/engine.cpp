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
  pool_.emplace(threads_);
  thread_ = std::thread([this] { serve(); });
}

void Engine::post(Task task, const std::atomic<float>* weight) {
  const std::lock_guard lock(mutex_);
  require(!stopping_, "the engine has stopped");
  tasks_.push_back({std::move(task), weight});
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

// Waits for some, or gives the end of `started_` once the engine stops.
std::list<Engine::Work>::iterator Engine::next_work() {
  const auto behind =
      std::min_element(started_.begin(), started_.end(), [](const Work& first, const Work& second) {
        return first.weighted_seconds < second.weighted_seconds;
      });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return stopping_ || !tasks_.empty() || !started_.empty(); });
  if (stopping_) return started_.end();
  if (tasks_.empty()) return behind;
  const auto work = tasks_.begin();
  if (!started_.empty()) work->weighted_seconds = behind->weighted_seconds;
  started_.splice(started_.end(), tasks_, work);  // which allocates nothing
  return work;
}

void Engine::serve() {
  platform::prepare_thread("moe-engine");
  const Compute compute{kernels_, *pool_};
  for (auto work = next_work(); work != started_.end(); work = next_work()) {
    const auto start = std::chrono::steady_clock::now();
    // Tasks report their own errors. One gets here only if reporting ran out of memory too.
    bool again = false;
    moe_message ignored;
    guarded(ignored, [&] { again = work->task(compute); });
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    work->weighted_seconds += spent.count() / (work->weight != nullptr ? work->weight->load() : 1);
    if (!again) started_.erase(work);
  }
}

}  // namespace moe
