#version 460
// The RMS norm of each row, in place.
#include "common.glsl"

layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { NormaliseArguments norm; };

#include "sum.glsl"

void main() {
  EACH_ROW(row, norm.count) {
    Floats values = Floats(plus(norm.values, 4 * row * norm.stride));
    float squares = 0;
    for (uint i = gl_LocalInvocationID.x; i < norm.width; i += kWideGroup) {
      squares += values.at[i] * values.at[i];
    }
    const float scale = rms_scale(squares, norm.width, norm.epsilon);
    for (uint i = gl_LocalInvocationID.x; i < norm.width; i += kWideGroup) {
      const float weight = is_given(norm.weight) ? Floats(norm.weight).at[i] : 1;
      values.at[i] = values.at[i] * scale * weight;
    }
  }
}
