// The mixing of a delta net or of Mamba-2, whose state stays on the device from token to token.
#pragma once

#include "vulkan/mixer_program.h"
#include "vulkan/snapshot_cache.h"

namespace moe::vulkan {

class RecurrenceProgram final : public BlockProgram {
 public:
  static bool can_run(const RecurrenceSpec& spec) {
    return spec.key_size <= static_cast<int>(kLargestStateKey);
  }

  RecurrenceProgram(MixerAreas& areas, RecurrenceSpec spec, int snapshots);

  size_t snapshot_bytes() const { return histories_.slot_bytes() + states_.slot_bytes(); }
  void allocate(DeviceContext& context, StatePools& state) override;
  void record(const Run& run) override;
  void replay(const Run& run) override;
  void decline(const Batch& batch) override;

 private:
  int width() const { return spec_.heads * spec_.head_size; }
  void save_logs(const Run& run) const;
  void convolve(const Run& run, const SnapshotCache::Step& step) const;
  void recur(const Run& run, const SnapshotCache::Step& step) const;
  void carry(const Run& run);

  RecurrenceSpec spec_;
  SnapshotCache histories_;  // of the convolution
  SnapshotCache states_;
  Kernel recur_;
  const Blob *weight_, *bias_, *rates_, *step_bias_, *skip_;
  DeviceNorm norm_;

  Moves moves_;
  std::vector<Area> inputs_;  // as in the spec
  Area convolved_, gates_;
  Values mixed_;
};

}  // namespace moe::vulkan
