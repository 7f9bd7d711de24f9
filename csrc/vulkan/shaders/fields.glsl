// Reads one row of a group of 32. A field of a block is followed by the same field of the other
// rows, so the threads of a group read consecutive bytes, at the offsets that the format's
// specification gives for one row.
Address weights;  // the workgroup's
uint group;       // in words from there
uint lane;

uint word_at(uint offset, uint index) { return Words(weights).at[group + offset * 8 + index]; }
uint u32(uint offset) { return word_at(offset, lane); }
uint u16(uint offset) { return word_at(offset, lane / 2) >> (lane % 2 * 16) & 0xFFFF; }
uint u8(uint offset) { return word_at(offset, lane / 4) >> (lane % 4 * 8) & 0xFF; }
float f16(uint offset) { return unpackHalf2x16(u16(offset)).x; }
float f32(uint offset) { return uintBitsToFloat(u32(offset)); }

uint bits(uint word, uint first, uint count) { return word >> first & ((1U << count) - 1); }

// These work on the four bytes of a word at once.
const uint kOnes = 0x01010101;
const uint kTops = 0x80808080;

uint byte_bits(uint word, uint first, uint count) {
  return word >> first & ((1U << count) - 1) * kOnes;
}

// Moves each of the four lowest runs of `count` bits to a byte of its own.
uint spread(uint word, uint count) {
  return bits(word, 0, count) | bits(word, count, count) << 8 |
         bits(word, 2 * count, count) << 16 | bits(word, 3 * count, count) << 24;
}

// Both must be below 128. The top bits keep a borrow from reaching the next byte.
uint minus(uint first, uint second) { return (first | kTops) - second ^ kTops; }

uint with_signs(uint sizes, uint negatives) {
  const uint mask = negatives * 0xFF;
  return minus(sizes & ~mask, sizes & mask);
}

// The common layout of 32 four-bit codes in 16 bytes: low nibbles first, then high ones.
uint nibbles(uint offset, uint quad) {
  return byte_bits(u32(offset + quad % 4 * 4), quad / 4 * 4, 4);
}

// A decoder leaves a run of 32 weights here. That of a float format fills `run`. Any other gives
// signed bytes, and for each half of them, weight = scale * code + offset.
vec4 run[8];
uint codes[8];
vec2 scales;
vec2 offsets;
#define EACH_QUAD UNROLLED(quad, 8)
