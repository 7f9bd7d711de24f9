// Records a step's commands, with the host's tasks between them, and submits as seldom as those
// tasks allow.
//
// A task is put off until later commands need it to have run. So the host records the next layer
// while the device runs this one, and a layer that needs nothing of the host costs no wait.
// Commands run in any order, except across a barrier or a `mark`.
#pragma once

#include <functional>

#include "vulkan/layout.h"
#include "vulkan/timestamps.h"

namespace moe::vulkan {

struct Grid {
  Word x;
  Word y = 1;
  Word z = 1;
};

// Bytes of pinned memory. They are valid until room is next made.
struct Staged {
  uint8_t* data = nullptr;
  size_t bytes = 0;

  template <class Item>
  Item* as() const {
    return reinterpret_cast<Item*>(data);
  }
  Rows as_rows_of(const Area& area) const {
    Rows rows;
    rows.values = as<float>();
    rows.stride = area.stride();
    return rows;
  }
};

// How long each wait of some kind of step took the last time.
using Pace = std::vector<Seconds>;

class Recorder {
 public:
  using Task = std::function<void()>;

  static constexpr size_t kStamps = 256;
  // The pinned bytes that it takes beyond the programs'.
  static constexpr size_t kOwnBytes = kStamps * sizeof(Word);

  Recorder(Device& device, const Requirements& requirements, QueueCounters& traffic,
           ShaderTimes& times);

  bool has_integer_dots() const { return stream_.device().hardware().info.has_integer_dots != 0; }
  DevicePointer pointer(const Area& area) const { return {&scratch_, area.offset}; }
  Address at(const Area& area) const { return pointer(area).address(); }
  Target target(const Values& values) const;

  // Starts a step. The pool's threads sleep whenever this one does. Either may be null.
  void start(ThreadPool* pool, Pace* pace);
  // Submits everything, and runs every task.
  void finish();
  void settle() noexcept;

  template <class Arguments>
  void dispatch(const Kernel& kernel, const Arguments& arguments, const Grid& grid) {
    static_assert(sizeof arguments <= Device::kArgumentBytes);
    dispatch(kernel, &arguments, sizeof arguments, grid);
  }
  void barrier() { barrier_is_due_ = true; }

  // Finishes if it must, so that pieces of these sizes can be staged and used together.
  void make_room(std::initializer_list<size_t> sizes);
  Staged stage(size_t bytes);
  void copy(const Staged& source, DevicePointer target);
  // The caller fills the result at once.
  Staged send(DevicePointer target, size_t bytes);
  template <class Item>
  void send(DevicePointer target, std::span<const Item> items) {
    std::copy(items.begin(), items.end(), send(target, items.size_bytes()).template as<Item>());
  }
  // The result is there for the tasks that are added after this.
  Staged fetch(DevicePointer source, size_t bytes);

  // Ends the batch, and returns its number.
  uint64_t mark();
  // Starts a batch that waits for an upload.
  void resume_after(Signal signal);
  // The task runs some time after the commands so far. None of them waits for it.
  void then(Task task);
  // Later commands wait for the task, yet go in the same submission. They hold the queue meanwhile,
  // so the task must only compute.
  void between(Task task);
  // Submits, and runs the task once the batch `after` has finished, beside those that follow it.
  // Later commands are submitted only then.
  void hand_over(uint64_t after, Task task);
  // Returns the number of the last batch.
  uint64_t submit();
  // Submits if the device would otherwise stand idle for long while the host records.
  void submit_if_past(int dispatches);
  void wait(uint64_t number);

 private:
  struct Pending {
    uint64_t after;
    Task task;
    uint64_t opens = 0;  // the gate of this batch
  };

  void dispatch(const Kernel& kernel, const void* arguments, Word bytes, const Grid& grid);
  // `kind` is an index of ShaderTimes.
  void add(size_t kind, FunctionRef<void(const Api&, VkCommandBuffer)> command);
  void see_earlier_writes();
  void run_tasks(uint64_t end);

  Buffer scratch_;
  Buffer pinned_;
  Timestamps timestamps_;
  Stream stream_;
  bool barrier_is_due_ = false;
  int dispatches_ = 0;  // since the last submission
  size_t staged_bytes_ = 0;

  std::deque<Pending> tasks_;
  // These count tasks since the first.
  uint64_t tasks_run_ = 0;
  uint64_t end_of_handed_over_ = 0;
  uint64_t end_of_gates_ = 0;

  ThreadPool* pool_ = nullptr;
  Pace* pace_ = nullptr;
  size_t waits_ = 0;
};

}  // namespace moe::vulkan
