// The engine thread, which alone touches sequence state, and what its models share.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "engine/events.h"
#include "engine/time_shares.h"
#include "layers/operations/block.h"
#include "support/budget.h"
#include "support/error.h"

namespace moe {

namespace vulkan {
class Driver;
}

class Engine {
 public:
  // Runs one slice, and returns true to run again. First slices run at once, in the order in which
  // the tasks were posted. After that, lanes share the thread, and so do the tasks of a lane.
  using Task = std::function<bool(const Compute&)>;

  explicit Engine(const moe_engine_options& options);
  ~Engine() { stop(); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // A task that runs again needs a lane. `weight` must outlive the task; without one, it is 1.
  void post(Task task, Lane lane = Lane::kNone, const std::atomic<float>* weight = nullptr);
  // Drops a reference on the engine thread, because freeing gigabytes takes a while.
  void dispose(std::shared_ptr<void> object) noexcept;
  // Drops the waiting tasks and joins the threads.
  void stop();

  const kernels::Kernels& kernels() const { return kernels_; }
  int threads() const { return threads_; }
  const std::shared_ptr<Budget>& budget() const { return budget_; }
  const std::shared_ptr<Events>& events() const { return events_; }
  // Null until devices have been found.
  std::shared_ptr<vulkan::Driver>& driver() { return driver_; }
  const std::shared_ptr<vulkan::Driver>& driver() const { return driver_; }
  bool stopping() const { return stopping_.load(); }

 private:
  struct Work {
    Task task;
    Lane lane = Lane::kNone;
    const std::atomic<float>* weight = nullptr;
    TimeShares::Clock::time_point posted{};
    double weighted_seconds = 0;  // in a lane, the least goes next
  };
  using WorkIterator = std::list<Work>::iterator;

  WorkIterator next_in(Lane lane);
  WorkIterator start_posted_work();
  WorkIterator next_work();
  void serve();

  const kernels::Kernels& kernels_;
  int threads_;
  std::shared_ptr<Budget> budget_;
  std::shared_ptr<Events> events_;
  std::shared_ptr<vulkan::Driver> driver_;
  std::optional<ThreadPool> pool_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Work> tasks_;
  std::list<Work> started_;  // only the engine thread uses this and the next
  TimeShares shares_;
  std::atomic<bool> stopping_{false};
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace moe
