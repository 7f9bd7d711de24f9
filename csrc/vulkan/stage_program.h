// A Stage on a device: each sublayer's connection and block, on a residual that stays there.
#pragma once

#include <deque>
#include <memory>

#include "layers/residual/stage.h"
#include "vulkan/connection_program.h"

namespace moe::vulkan {

class StageProgram {
 public:
  using MakeBlock = FunctionRef<std::unique_ptr<BlockProgram>(Layout, const Sublayer&)>;

  StageProgram(Layout layout, const Areas& areas, const Stage& stage, MakeBlock make_block);

  void for_each_block(FunctionRef<void(BlockProgram&)> use) const {
    for (const Part& part : parts_) use(*part.block);
  }
  // It ends with a barrier.
  void record(const Run& run) const;

 private:
  struct Part {
    ConnectionProgram connection;
    std::unique_ptr<BlockProgram> block;
    DeviceNorm output_norm;
    float scale;
  };

  void apply(const Run& run, const DeviceNorm& norm, const Area& values) const;

  const Areas& areas_;
  const Stage& stage_;
  int size_;
  Area sum_;
  DeviceNorm sum_norm_;
  std::deque<Part> parts_;
};

}  // namespace moe::vulkan
