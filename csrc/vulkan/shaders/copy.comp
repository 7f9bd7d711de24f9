#version 460
// Groups lie along x and rows along y.
#include "common.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { CopyArguments copy; };

void main() {
  const uint from = gl_WorkGroupID.y * copy.source_stride + gl_WorkGroupID.x * copy.source_step;
  const uint to = gl_WorkGroupID.y * copy.target_stride + gl_WorkGroupID.x * copy.target_step;
  EACH(i, copy.width) Floats(copy.target).at[to + i] = Floats(copy.source).at[from + i];
}
