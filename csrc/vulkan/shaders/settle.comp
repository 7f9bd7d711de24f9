#version 460
// Turns a row's projections into the shares of Sinkhorn streams: those for reading, those for
// writing, and a matrix whose rows and columns sum to one. Each thread takes a row.
#include "common.glsl"

layout(local_size_x = 32) in;
layout(push_constant) uniform Arguments { SettleArguments settle; };
layout(constant_id = 0) const uint STREAMS = 1;
layout(constant_id = 1) const bool WRITES = true;

#define SHARE(i) Floats(settle.shares).at[gl_GlobalInvocationID.x * settle.stride + (i)]

float matrix[STREAMS * STREAMS];

float share(uint i) {
  return SHARE(i) * Floats(settle.scales).at[min(i / STREAMS, 2)] + Floats(settle.bias).at[i];
}

// `step` is within a row or a column, and `stride` between them.
void balance(uint step, uint stride) {
  UNROLLED(line, STREAMS) {
    float sum = 0;
    UNROLLED(i, STREAMS) sum += matrix[line * stride + i * step];
    UNROLLED(i, STREAMS) matrix[line * stride + i * step] /= sum + settle.epsilon;
  }
}

void main() {
  if (gl_GlobalInvocationID.x >= settle.rows) return;
  UNROLLED(i, STREAMS) SHARE(i) = sigmoid(share(i)) + settle.epsilon;
  if (!WRITES) return;
  UNROLLED(i, STREAMS) SHARE(STREAMS + i) = 2 * sigmoid(share(STREAMS + i));

  UNROLLED(i, STREAMS * STREAMS) matrix[i] = share(2 * STREAMS + i);
  UNROLLED(line, STREAMS) {
    const uint first = line * STREAMS;
    float largest = matrix[first];
    UNROLLED(i, STREAMS) largest = max(largest, matrix[first + i]);
    float sum = 0;
    UNROLLED(i, STREAMS) sum += matrix[first + i] = exp(matrix[first + i] - largest);
    UNROLLED(i, STREAMS) matrix[first + i] = matrix[first + i] / sum + settle.epsilon;
  }
  for (uint iteration = 0; iteration < settle.iterations; ++iteration) {
    if (iteration > 0) balance(1, STREAMS);
    balance(STREAMS, 1);
  }
  UNROLLED(i, STREAMS * STREAMS) SHARE(2 * STREAMS + i) = matrix[i];
}
