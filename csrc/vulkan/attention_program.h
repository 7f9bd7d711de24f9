// A whole attention block: projections, norms, rope, the cache and the softmax. When a batch reads
// more pages than the device has room for, only the projections run there.
#pragma once

#include "layers/mixers/attention.h"
#include "vulkan/kv_mirror.h"
#include "vulkan/mixer_program.h"

namespace moe::vulkan {

class AttentionProgram final : public Program, SublayerOffload {
 public:
  static bool can_run(const Attention& attention, const Limits& limits);

  AttentionProgram(Requirements& requirements, Sublayer& sublayer, const Attention& attention,
                   KvMirror& mirror, int sizes);

  void record(DeviceContext& context) override;
  void install() noexcept override { io_.sublayer().offload_to(this); }

 private:
  bool run(const Compute& compute, const Batch& batch, const Workspace& workspace) override;
  void record_rotations(const Recorder& recorder) const;
  void record_attention(const Recorder& recorder) const;
  void put_tasks(const Batch& batch) const;

  Attention::Spec spec_;
  const PagedCache::Shape& shape_;
  Word kv_type_;
  Word head_elements_;
  int most_rows_;
  int sizes_;
  KvMirror& mirror_;
  int layer_;  // in the mirror
  MixerProgram projections_only_;

  Layout layout_;
  SublayerIo io_;
  DeviceLinear query_, key_, value_, output_;
  DeviceNorm query_norm_, key_norm_;
  const Blob* sinks_;
  StagedArea angles_, cells_, tasks_, table_, keys_, values_;
  Area queries_, partials_, mixed_;
  DeviceContext* context_ = nullptr;
  CommandBuffers command_buffers_;
};

}  // namespace moe::vulkan
