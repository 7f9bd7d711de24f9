#version 460
// Adds a block's output to the residual streams.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { JoinArguments join; };
layout(constant_id = 0) const uint STREAMS = 1;
layout(constant_id = 1) const uint KIND = kOneStream;

float share(uint i) { return Floats(join.shares).at[gl_WorkGroupID.y * join.share_stride + i]; }

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint quad = gl_GlobalInvocationID.x;
  if (4 * quad >= join.width) return;
  Quads streams = Quads(plus(join.streams, 4 * row * join.stride));
  vec4 added = vec4(0);
  if (is_given(join.outputs)) {
    added = join.scale * Quads(join.outputs).at[row * join.output_stride / 4 + quad];
  }
  vec4 before[STREAMS];
  UNROLLED(from, STREAMS) before[from] = streams.at[from * join.width / 4 + quad];
  UNROLLED(to, STREAMS) {
    vec4 sum = added;
    if (KIND == kOneStream && join.kept != 0) sum += join.kept * before[to];
    if (KIND == kGatedStreams) sum = before[to] + 2 * sigmoid(share(to) / STREAMS) * added;
    if (KIND == kSinkhornStreams) {
      sum *= share(STREAMS + to);
      UNROLLED(from, STREAMS) sum += share((2 + from) * STREAMS + to) * before[from];
    }
    streams.at[to * join.width / 4 + quad] = sum;
  }
}
