// Reads one row of a group of 32. A field of a block is followed by the same field of the other
// rows, so the threads of a group read consecutive bytes, at the offsets that the format's
// specification gives for one row.
Words group;
uint lane;

uint u32(uint offset) { return group.at[offset * 8 + lane]; }
uint u16(uint offset) { return group.at[offset * 8 + lane / 2] >> (lane % 2 * 16) & 0xFFFF; }
uint u8(uint offset) { return group.at[offset * 8 + lane / 4] >> (lane % 4 * 8) & 0xFF; }
float f16(uint offset) { return unpackHalf2x16(u16(offset)).x; }
float f32(uint offset) { return uintBitsToFloat(u32(offset)); }

uint bits(uint word, uint first, uint count) { return word >> first & ((1U << count) - 1); }

// Four runs of bits, `apart` from each other.
uvec4 spread(uint word, uint first, uint count, uint apart) {
  return uvec4(word >> first) >> (uvec4(0, 1, 2, 3) * apart) & ((1U << count) - 1);
}
uvec4 byte_bits(uint word, uint first, uint count) { return spread(word, first, count, 8); }
vec4 signed_bytes(uint word) { return vec4(ivec4(word) << ivec4(24, 16, 8, 0) >> 24); }

// The common layout of 32 four-bit codes in 16 bytes: low nibbles first, then high ones.
uvec4 nibbles(uint offset, uint quad) {
  return byte_bits(u32(offset + quad % 4 * 4), quad / 4 * 4, 4);
}

// A decoder leaves a run of 32 weights here.
vec4 run[8];
#define EACH_QUAD [[unroll]] for (uint quad = 0; quad < 8; ++quad)
