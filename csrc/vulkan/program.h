// A program does one part of the network on a device.
//
// It is constructed without a device, and adds what it needs to a Layout. So a plan and a load
// count the same bytes.
#pragma once

#include "layers/network/offload.h"
#include "vulkan/device_context.h"
#include "vulkan/operations.h"

namespace moe::vulkan {

// The device's counterpart of a Workspace: the areas that outlast a block.
struct Areas {
  explicit Areas(Layout& layout) {
    const Limits& limits = layout.limits();
    streams = layout.floats(layout.step_tokens(), limits.streams * limits.hidden_size);
    shares = layout.floats(layout.step_tokens(), (2 + limits.streams) * limits.streams);
    input = layout.values(layout.step_tokens(), limits.hidden_size);
    output = layout.floats(layout.step_tokens(), limits.hidden_size);
  }

  Area streams;
  Area shares;
  Values input;
  Area output;
};

// One offer, as it is being recorded. It lasts until all of its tasks have run.
struct Run {
  Recorder& recorder;
  DeviceContext& context;
  const Offer& offer;
  Word rows;

  const Batch& batch() const { return offer.batch; }
  ThreadPool& pool() const { return offer.compute.pool; }
  // The bytes of the batch's rows.
  size_t bytes(const Area& area) const { return rows * area.row_bytes; }

  void send(const Rows& source, const Area& target) const {
    const Staged staged = recorder.send(recorder.pointer(target), bytes(target));
    copy_rows(pool(), rows, target.width(), source, staged.as_rows_of(target));
  }
  Rows fetch(const Area& source) const {
    return recorder.fetch(recorder.pointer(source), bytes(source)).as_rows_of(source);
  }
};

class BlockProgram {
 public:
  virtual ~BlockProgram() = default;

  // Takes the memory that it keeps for itself, and whatever else can fail.
  virtual void allocate(DeviceContext& /*context*/, StatePools& /*state*/) {}
  virtual void install() noexcept {}

  // Reads the input area and writes the output area. The caller adds a barrier on either side.
  virtual void record(const Run& run) = 0;
  // As Block::replay.
  virtual void replay(const Run& /*run*/) {}
  // Readies the host's state for the CPU to do the batch instead.
  virtual void decline(const Batch& /*batch*/) {}
};

}  // namespace moe::vulkan
