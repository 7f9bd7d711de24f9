#include "vulkan/command_buffers.h"

#include <bit>

namespace moe::vulkan {

void Recorder::send(const Port& port, size_t rows) const {
  const VkBufferCopy range{port.pinned_offset, port.offset, rows * port.row_bytes};
  station_.stream().device().api().CmdCopyBuffer(commands_, station_.pinned().handle(),
                                                 station_.scratch().handle(), 1, &range);
}

void Recorder::fetch(const Port& port) const {
  const VkBufferCopy range{port.offset, port.pinned_offset, rows_ * port.row_bytes};
  station_.stream().device().api().CmdCopyBuffer(commands_, station_.scratch().handle(),
                                                 station_.pinned().handle(), 1, &range);
}

void Recorder::dispatch(const Kernel& kernel, const void* arguments, Word bytes,
                        const Grid& grid) const {
  Device& device = station_.stream().device();
  const auto& most = device.hardware().limits.maxComputeWorkGroupCount;
  if (grid.x > most[0] || grid.y > most[1] || grid.z > most[2]) {
    throw DeviceError("a step of this model has more workgroups than the device can run");
  }
  const Api& api = device.api();
  api.CmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, device.pipeline(kernel));
  api.CmdPushConstants(commands_, device.layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, bytes,
                       arguments);
  api.CmdDispatch(commands_, grid.x, grid.y, grid.z);
}

void Script::record(Station& station, int most_rows, int sizes,
                    FunctionRef<void(const Recorder&)> write) {
  static_assert(std::has_single_bit(Word{MOE_MOST_FEW_ROWS}));
  Stream& stream = station.stream();
  for (int power = 1; power / 2 < most_rows; power *= 2) {
    VkCommandBuffer& commands = recordings_.emplace_back();
    if (!covers(sizes, power)) continue;
    commands = stream.allocate();
    stream.record(commands, [&] {
      write({station, commands, std::min(power, most_rows)});
      stream.barrier(commands);
      stream.device().api().CmdFillBuffer(commands, station.pinned().handle(),
                                          Layout::kCounts.pinned_offset + offsetof(Counts, done),
                                          sizeof(Word), 1);
    });
  }
}

VkCommandBuffer Script::for_rows(int rows) const {
  return recordings_[std::bit_width(static_cast<Word>(rows - 1))];
}

}  // namespace moe::vulkan
