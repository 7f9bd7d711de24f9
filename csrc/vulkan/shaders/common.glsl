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

bool is_given(Address address) { return address != Address(0); }

Address plus(Address address, uint bytes) {
  uint carry;
  const uint low = uaddCarry(address.x, bytes, carry);
  return Address(low, address.y + carry);
}

// A dispatch is recorded for the most rows that it may get; `count` points at how many there are.
#define EACH_ROW(row, count) \
  for (uint row = gl_WorkGroupID.y; row < Words(count).at[0]; row += gl_NumWorkGroups.y)

float sigmoid(float value) { return 1 / (1 + exp(-value)); }
