#version 460
// Readies one head of queries or keys in place: its norm, its rope and its scale. A key then goes
// into the cache, with its value.
#include "common.glsl"
#include "cache.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RotateArguments rope; };

#include "sum.glsl"

#define EACH_DIMENSION for (uint i = gl_LocalInvocationID.x; i < rope.size; i += gl_WorkGroupSize.x)

shared float head[kLargestHead];

float turned(uint row, uint i) {
  const uint offset = i - rope.start;
  if (offset >= 2 * rope.pairs) return head[i];
  const bool adjacent = rope.adjacent != 0;
  const uint pair = adjacent ? offset / 2 : offset % rope.pairs;
  const uint apart = adjacent ? 1 : rope.pairs;
  const bool second = adjacent ? offset % 2 == 1 : offset >= rope.pairs;
  const float cosine = Floats(rope.angles).at[row * rope.angle_stride + pair];
  const float sine = Floats(rope.angles).at[row * rope.angle_stride + rope.pairs + pair];
  return head[i] * cosine + (second ? head[i - apart] : -head[i + apart]) * sine;
}

void main() {
  EACH_ROW(row, rope.count) {
    const uint first = row * rope.stride + gl_WorkGroupID.x * rope.head_stride;
    float squares = 0;
    EACH_DIMENSION {
      head[i] = Floats(rope.heads).at[first + i];
      squares += head[i] * head[i];
    }
    if (is_given(rope.norm)) {
      const float scale = rms_scale(squares, rope.size, rope.epsilon);
      EACH_DIMENSION head[i] = head[i] * scale * Floats(rope.norm).at[i];
    }
    barrier();

    EACH_DIMENSION {
      const float value = turned(row, i) * rope.scale;
      Floats(rope.heads).at[first + i] = value;
      if (!is_given(rope.values)) continue;
      const uint cell = Words(rope.cells).at[row];
      const uint start = cell / 32 * rope.page_elements + gl_WorkGroupID.x * rope.head_elements;
      write_cache(rope.cache, start + key_place(cell, i), value);
      write_cache(rope.cache, start + value_place(cell, i, rope.size),
                  Floats(rope.values).at[first + i]);
    }
    barrier();
  }
}
