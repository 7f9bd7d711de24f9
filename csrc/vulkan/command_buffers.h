// A program's command buffers. They are recorded at load, one for each power of two of rows, so a
// step only has to submit one.
#pragma once

#include <cstddef>

#include "vulkan/device_context.h"

namespace moe::vulkan {

// `sizes` is a set of MOE_FEW_ROWS and MOE_MANY_ROWS.
inline bool covers(int sizes, int rows) {
  return (sizes & (rows <= MOE_MOST_FEW_ROWS ? MOE_FEW_ROWS : MOE_MANY_ROWS)) != 0;
}

struct Grid {
  Word x;
  Word y = 1;
  Word z = 1;
};

// Commands run in any order, except across a barrier.
class Recorder {
 public:
  Recorder(DeviceContext& context, VkCommandBuffer commands, int rows)
      : context_(context), commands_(commands), rows_(rows) {}

  // The most rows that this command buffer will be submitted for.
  Word rows() const { return rows_; }
  Address at(const Area& area) const { return context_.scratch().address() + area.offset; }
  Address row_count() const { return at(Layout::kCounts) + offsetof(Counts, rows); }
  Address slot_count() const { return at(Layout::kCounts) + offsetof(Counts, slots); }
  Address task_count() const { return at(Layout::kCounts) + offsetof(Counts, tasks); }

  void send(const StagedArea& staged, size_t rows) const;
  void fetch(const StagedArea& staged) const;
  void barrier() const { context_.stream().barrier(commands_); }
  template <class Arguments>
  void dispatch(const Kernel& kernel, const Arguments& arguments, const Grid& grid) const {
    static_assert(sizeof arguments <= Device::kArgumentBytes);
    dispatch(kernel, &arguments, sizeof arguments, grid);
  }

 private:
  void dispatch(const Kernel& kernel, const void* arguments, Word bytes, const Grid& grid) const;

  DeviceContext& context_;
  VkCommandBuffer commands_;
  Word rows_;
};

class CommandBuffers {
 public:
  void record(DeviceContext& context, int most_rows, int sizes,
              FunctionRef<void(const Recorder&)> write);
  VkCommandBuffer for_rows(int rows) const;

 private:
  std::vector<VkCommandBuffer> buffers_;
};

}  // namespace moe::vulkan
