#include "engine/engine.h"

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

void Engine::post(Task task) {
  const std::lock_guard lock(mutex_);
  require(!stopping_, "the engine has stopped");
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

void Engine::dispose(std::shared_ptr<void> object) noexcept {
  const std::lock_guard lock(mutex_);
  if (stopped_) {
    object.reset();  // with no engine thread, the lock keeps releases apart
    return;
  }
  try {
    tasks_.emplace_back([held = std::move(object)](const Compute&) { return false; });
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
  tasks_.clear();
  stopped_ = true;
}

void Engine::serve() {
  platform::prepare_thread("moe-engine");
  const Compute compute{kernels_, *pool_};
  std::list<Task> current;  // splicing moves a task between the lists without allocating
  for (;;) {
    {
      std::unique_lock lock(mutex_);
      tasks_.splice(tasks_.end(), current);
      changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
      if (stopping_) return;
      current.splice(current.end(), tasks_, tasks_.begin());
    }
    // Tasks report their own errors. One gets here only if reporting ran out of memory too.
    bool again = false;
    moe_message ignored;
    guarded(ignored, [&] { again = current.front()(compute); });
    if (!again) current.clear();
  }
}

}  // namespace moe
