#version 460
// The RMS norm of a group of a row, perhaps with a gate. Groups lie along x and rows along y.
#include "common.glsl"

layout(local_size_x = 128) in;
layout(push_constant) uniform Arguments { NormaliseArguments norm; };
layout(constant_id = 0) const uint MODE = kNormOnly;

#include "sum.glsl"
#include "target.glsl"

vec4 read(Address source, uint quad) {
  const uint first = gl_WorkGroupID.y * norm.source_stride + gl_WorkGroupID.x * norm.width;
  return Quads(source).at[first / 4 + quad];
}

vec4 silu(vec4 values) { return values * sigmoid(values); }

vec4 input_at(uint quad) {
  const vec4 values = read(norm.source, quad);
  return MODE == kSiluThenNorm ? values * silu(read(norm.gates, quad)) : values;
}

void main() {
  const uint quads = (norm.width + 31) / 32 * 8;  // the padding is zeros
  float scale = 1;
  if (MODE != kQuantizeOnly) {
    float squares = 0;
    EACH(quad, quads) squares += dot(input_at(quad), input_at(quad));
    scale = rms_scale(squares, norm.width, norm.epsilon);
  }
  for (uint first = 0; first < quads; first += gl_WorkGroupSize.x) {
    const uint quad = first + THREAD;
    vec4 values = vec4(0);
    if (quad < quads) {
      values = input_at(quad) * scale;
      if (is_given(norm.weight)) {
        values *= Quads(norm.weight).at[gl_WorkGroupID.x * norm.weight_step / 4 + quad];
      }
      if (MODE == kNormThenSilu) values *= silu(read(norm.gates, quad));
      if (MODE == kNormThenSigmoid) values *= sigmoid(read(norm.gates, quad));
    }
    put(norm.target, gl_WorkGroupID.y, gl_WorkGroupID.x * quads + quad, values, quad < quads);
  }
}
