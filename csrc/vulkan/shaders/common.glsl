// What every shader starts with. Memory is reached by address, so there are no descriptors, and
// threads meet only through shared memory, so the size of a subgroup does not matter.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

#define Address uvec2
#define Word uint
#include "interface.h"

layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Quads { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer WordQuads { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Tiles { Tile at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Pairs { Pair at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer CountsAt { Counts are; };

#define THREAD gl_LocalInvocationID.x
#define EACH(i, count) for (uint i = THREAD; i < (count); i += gl_WorkGroupSize.x)
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)

bool is_given(Address address) { return address != Address(0); }

// Mesa's software driver loads from an address that all threads share even in a short branch that
// none of them takes. So such a load is always made, from `other` if it is not wanted.
Address or_else(Address address, Address other) { return is_given(address) ? address : other; }

// Only for an address that the whole workgroup shares. With subgroups of 16, Mesa's software driver
// crashes where threads turn different numbers into pointers, so those use indices.
Address plus(Address address, uint bytes) {
  uint carry;
  const uint low = uaddCarry(address.x, bytes, carry);
  return Address(low, address.y + carry);
}

bool is_finite(float value) { return (floatBitsToUint(value) & 0x7FFFFFFF) < 0x7F800000; }

vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

uint packed_bytes(ivec4 codes) {
  const uvec4 bytes = (uvec4(codes) & 0xFF) << uvec4(0, 8, 16, 24);
  return bytes.x | bytes.y | bytes.z | bytes.w;
}

float sigmoid(float value) { return 1 / (1 + exp(-value)); }
vec4 sigmoid(vec4 values) { return 1 / (1 + exp(-values)); }

// A device's logarithm has too few digits near 1, so small powers go through its series.
float softplus(float value) {
  const float x = exp(value);
  if (x < 0.1) return x * (1 - x * (0.5 - x * (1.0 / 3 - x * (0.25 - x * (0.2 - x / 6)))));
  return value > 20 ? value : log(1 + x);
}
