#version 460
// Makes one row of several residual streams, for a block to read.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { BlendArguments blend; };
layout(constant_id = 0) const uint STREAMS = 1;
layout(constant_id = 1) const uint KIND = kGatedStreams;

#include "target.glsl"

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint quad = gl_GlobalInvocationID.x;
  const bool is_inside = 4 * quad < blend.width;
  vec4 sum = vec4(0);
  UNROLLED(stream, STREAMS) if (is_inside) {
    const uint place = stream * blend.width / 4 + quad;
    const vec4 share =
        KIND == kGatedStreams
            ? sigmoid(Quads(blend.shares).at[row * blend.share_stride / 4 + place]) / STREAMS
            : vec4(Floats(blend.shares).at[row * blend.share_stride + stream]);
    sum += share * Quads(blend.streams).at[row * blend.stride / 4 + place];
  }
  put(blend.target, row, quad, sum, is_inside);
}
