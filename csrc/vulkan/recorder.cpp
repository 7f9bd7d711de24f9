#include "vulkan/recorder.h"

namespace moe::vulkan {
namespace {

struct Scope {
  VkPipelineStageFlags stages;
  VkAccessFlags accesses;
};

constexpr Word kWorkStages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr Scope kWrites{kWorkStages, VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT};
constexpr Scope kUses{kWorkStages,
                      kWrites.accesses | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT};
constexpr Scope kAllWrites{kWorkStages | VK_PIPELINE_STAGE_HOST_BIT,
                           kWrites.accesses | VK_ACCESS_HOST_WRITE_BIT};
constexpr Scope kHostReads{VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT};

void order(const Stream& stream, Scope before, Scope after) {
  auto barrier = blank<VkMemoryBarrier>(VK_STRUCTURE_TYPE_MEMORY_BARRIER);
  barrier.srcAccessMask = before.accesses;
  barrier.dstAccessMask = after.accesses;
  stream.device().api().CmdPipelineBarrier(stream.commands(), before.stages, after.stages, 0, 1,
                                           &barrier, 0, nullptr, 0, nullptr);
}

}  // namespace

Recorder::Recorder(Device& device, const Requirements& requirements, QueueCounters& traffic,
                   ShaderTimes& times)
    : scratch_(device, requirements.scratch_bytes, Buffer::Side::kDevice),
      pinned_(device, kOwnBytes + requirements.pinned_bytes, Buffer::Side::kHost),
      timestamps_(device, times),
      stream_(device, Queue::kCompute, traffic) {
  std::fill_n(pinned_.data(), kOwnBytes, 0);
}

Target Recorder::target(const Values& values) const {
  const bool quantizes = has_integer_dots() && values.blocks.row_bytes > 0;
  return {at(values.floats), quantizes ? at(values.blocks) : 0, values.floats.stride(),
          static_cast<Word>(values.blocks.row_bytes)};
}

void Recorder::start(ThreadPool* pool, Pace* pace) {
  pool_ = pool;
  pace_ = pace;
  waits_ = 0;
  staged_bytes_ = kOwnBytes;
}

void Recorder::finish() {
  const uint64_t last = submit();
  run_tasks(tasks_run_ + tasks_.size());
  wait(last);
  timestamps_.collect();
}

void Recorder::settle() noexcept {
  tasks_.clear();
  stream_.settle();
}

void Recorder::see_earlier_writes() {
  order(stream_, kAllWrites, kUses);
  barrier_is_due_ = false;
}

void Recorder::add(size_t kind, FunctionRef<void(const Api&, VkCommandBuffer)> command) {
  if (stream_.commands() == nullptr) resume_after({});
  if (barrier_is_due_) order(stream_, kWrites, kUses);
  const bool is_timed = timestamps_.start(stream_.commands(), kind);
  command(stream_.device().api(), stream_.commands());
  if (is_timed) timestamps_.stop(stream_.commands());
  barrier_is_due_ = is_timed;  // or the next command's time would overlap
}

void Recorder::dispatch(const Kernel& kernel, const void* arguments, Word bytes, const Grid& grid) {
  Device& device = stream_.device();
  const auto& most = device.hardware().limits.maxComputeWorkGroupCount;
  if (grid.x > most[0] || grid.y > most[1] || grid.z > most[2]) {
    throw DeviceError("a step of this model has more workgroups than the device can run");
  }
  add(static_cast<size_t>(kernel.shader), [&](const Api& api, VkCommandBuffer commands) {
    api.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, device.pipeline(kernel));
    api.CmdPushConstants(commands, device.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, bytes,
                         arguments);
    api.CmdDispatch(commands, grid.x, grid.y, grid.z);
  });
  ++dispatches_;
}

void Recorder::make_room(std::initializer_list<size_t> sizes) {
  size_t bytes = 0;
  for (const size_t size : sizes) bytes += aligned(size);
  if (staged_bytes_ + bytes <= pinned_.bytes()) return;
  if (kOwnBytes + bytes > pinned_.bytes()) throw DeviceError("a step has too little pinned memory");
  finish();
  staged_bytes_ = kOwnBytes;
}

Staged Recorder::stage(size_t bytes) {
  make_room({bytes});
  return {pinned_.data() + std::exchange(staged_bytes_, staged_bytes_ + aligned(bytes)), bytes};
}

void Recorder::copy(const Staged& source, DevicePointer target) {
  const VkBufferCopy range{static_cast<size_t>(source.data - pinned_.data()), target.offset,
                           source.bytes};
  add(ShaderTimes::kTransfers, [&](const Api& api, VkCommandBuffer commands) {
    api.CmdCopyBuffer(commands, pinned_.handle(), target.buffer->handle(), 1, &range);
  });
}

Staged Recorder::send(DevicePointer target, size_t bytes) {
  const Staged staged = stage(bytes);
  copy(staged, target);
  return staged;
}

Staged Recorder::fetch(DevicePointer source, size_t bytes) {
  const Staged staged = stage(bytes);
  const VkBufferCopy range{source.offset, static_cast<size_t>(staged.data - pinned_.data()), bytes};
  add(ShaderTimes::kTransfers, [&](const Api& api, VkCommandBuffer commands) {
    api.CmdCopyBuffer(commands, source.buffer->handle(), pinned_.handle(), 1, &range);
  });
  return staged;
}

// A batch ends by stamping its number in pinned memory, for `wait`.
uint64_t Recorder::mark() {
  const uint64_t number = stream_.last_begun();
  if (stream_.commands() == nullptr) return number;
  order(stream_, kWrites, kUses);
  stream_.device().api().CmdFillBuffer(stream_.commands(), pinned_.handle(),
                                       number % kStamps * sizeof(Word), sizeof(Word),
                                       static_cast<Word>(number));
  order(stream_, kWrites, kHostReads);
  stream_.end();
  return number;
}

void Recorder::resume_after(Signal signal) {
  mark();
  stream_.begin(signal);
  see_earlier_writes();
}

void Recorder::then(Task task) { tasks_.push_back({stream_.last_begun(), std::move(task)}); }

void Recorder::between(Task task) {
  const uint64_t after = mark();
  stream_.begin_gated();
  see_earlier_writes();
  tasks_.push_back({after, std::move(task), stream_.last_begun()});
  end_of_gates_ = tasks_run_ + tasks_.size();
}

void Recorder::hand_over(uint64_t after, Task task) {
  submit();
  tasks_.push_back({after, std::move(task)});
  end_of_handed_over_ = tasks_run_ + tasks_.size();
}

uint64_t Recorder::submit() {
  const uint64_t last = mark();
  run_tasks(end_of_handed_over_);
  stream_.submit();
  dispatches_ = 0;
  run_tasks(end_of_gates_);
  return last;
}

void Recorder::submit_if_past(int dispatches) {
  if (dispatches_ > dispatches) submit();
}

void Recorder::run_tasks(uint64_t end) {
  for (; tasks_run_ < end; ++tasks_run_) {
    const Pending pending = std::move(tasks_.front());
    tasks_.pop_front();
    wait(pending.after);
    pending.task();
    stream_.open_gate(pending.opens);
  }
}

void Recorder::wait(uint64_t number) {
  const uint64_t first = stream_.last_finished() + 1;
  if (number < first) return;
  Seconds unknown{};
  if (pace_ != nullptr && pace_->size() == waits_) pace_->emplace_back();
  Seconds& expected = pace_ != nullptr ? (*pace_)[waits_++] : unknown;
  if (pool_ != nullptr && (expected == Seconds{} || expected > Stream::kSpin)) pool_->rest();
  expected = stream_.wait(number, expected);
  // Vulkan lets a wait succeed on a lost device, whose results are then stale.
  const auto* stamps = reinterpret_cast<const volatile Word*>(pinned_.data());
  for (uint64_t batch = first; batch <= number; ++batch) {
    if (static_cast<int32_t>(stamps[batch % kStamps] - static_cast<Word>(batch)) < 0) {
      check(VK_ERROR_DEVICE_LOST, "finish its work");
    }
  }
}

}  // namespace moe::vulkan
