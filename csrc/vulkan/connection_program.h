// A Connection on a device: how a block reads the residual streams there, and joins them.
#pragma once

#include "vulkan/program.h"

namespace moe::vulkan {

class ConnectionProgram {
 public:
  ConnectionProgram(Layout layout, const Areas& areas, const Connection& connection);

  // Leaves the block's input in its area. Neither adds a barrier at its ends.
  void read(const Run& run) const;
  void write(const Run& run, float scale) const;

 private:
  using Kind = Connection::Spec::Kind;

  void read_gated(const Run& run) const;
  void read_sinkhorn(const Run& run) const;
  void blend(const Run& run, const Area& streams, const Area& shares, const Values& target) const;

  const Areas& areas_;
  Connection::Spec spec_;
  Word streams_;
  int size_;
  DeviceNorm norm_;
  DeviceLinear shares_, down_, up_;
  const Blob* bias_ = nullptr;
  const Blob* scales_ = nullptr;
  Values normalised_, narrow_;
  Area gates_;
};

// target = kept * target + scale * source. Without a source, the last term is left out.
void add_scaled(const Run& run, const Area& target, float kept, const Area* source, float scale);

}  // namespace moe::vulkan
