#version 460
// A causal convolution of each channel, followed by SiLU. Workgroups past the last row write the
// inputs that the next tokens will need.
#include "common.glsl"

layout(local_size_x = kQuadGroup) in;
layout(push_constant) uniform Arguments { ConvolveArguments convolution; };

uint quad;
uint history;

// The index counts from the first row of the history.
vec4 input_at(uint index) {
  if (index >= history) {
    return Quads(convolution.inputs).at[(index - history) * convolution.stride / 4 + quad];
  }
  if (!is_given(convolution.from)) return vec4(0);
  return Quads(convolution.from).at[index * convolution.channels / 4 + quad];
}

void main() {
  const uint row = gl_WorkGroupID.y;
  const uint quads = convolution.channels / 4;
  quad = gl_GlobalInvocationID.x;
  history = (convolution.taps - 1) * convolution.dilation;
  if (quad >= quads) return;
  if (row >= convolution.rows) {
    Quads(convolution.to).at[(row - convolution.rows) * quads + quad] = input_at(row);
    return;
  }
  vec4 sum = is_given(convolution.bias) ? Quads(convolution.bias).at[quad] : vec4(0);
  for (uint tap = 0; tap < convolution.taps; ++tap) {
    sum += input_at(row + tap * convolution.dilation) *
           Quads(convolution.weight).at[tap * quads + quad];
  }
  Quads(convolution.outputs).at[row * convolution.stride / 4 + quad] = sum * sigmoid(sum);
}
