// Times an upload, and one product on a device and on the CPU, so that a plan can tell where each
// part is faster.
#pragma once

#include "layers/operations/block.h"
#include "vulkan/device.h"

namespace moe::vulkan {

// The matrix takes about `host_bytes` at most.
moe_device_speed measure_speed(const Compute& compute, Device& device, size_t host_bytes);

}  // namespace moe::vulkan
