#include "vulkan/command_buffers.h"

#include <bit>

namespace moe::vulkan {

void Recorder::send(const StagedArea& staged, size_t rows) const {
  const VkBufferCopy range{staged.pinned_offset, staged.offset, rows * staged.row_bytes};
  context_.stream().device().api().CmdCopyBuffer(commands_, context_.pinned().handle(),
                                                 context_.scratch().handle(), 1, &range);
}

void Recorder::fetch(const StagedArea& staged) const {
  const VkBufferCopy range{staged.offset, staged.pinned_offset, rows_ * staged.row_bytes};
  context_.stream().device().api().CmdCopyBuffer(commands_, context_.scratch().handle(),
                                                 context_.pinned().handle(), 1, &range);
}

void Recorder::dispatch(const Kernel& kernel, const void* arguments, Word bytes,
                        const Grid& grid) const {
  Device& device = context_.stream().device();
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

void CommandBuffers::record(DeviceContext& context, int most_rows, int sizes,
                            FunctionRef<void(const Recorder&)> write) {
  static_assert(std::has_single_bit(Word{MOE_MOST_FEW_ROWS}));
  Stream& stream = context.stream();
  for (int power = 1; power / 2 < most_rows; power *= 2) {
    VkCommandBuffer& commands = buffers_.emplace_back();
    if (!covers(sizes, power)) continue;
    commands = stream.allocate();
    stream.record(commands, [&] {
      write({context, commands, std::min(power, most_rows)});
      stream.barrier(commands);
      stream.device().api().CmdFillBuffer(commands, context.pinned().handle(),
                                          Layout::kCounts.pinned_offset + offsetof(Counts, done),
                                          sizeof(Word), 1);
    });
  }
}

VkCommandBuffer CommandBuffers::for_rows(int rows) const {
  return buffers_[std::bit_width(static_cast<Word>(rows - 1))];
}

}  // namespace moe::vulkan
