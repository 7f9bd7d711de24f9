// Decoders of the formats whose blocks hold 64 weights at most. Each gets the number of a run.

// A float matrix may end inside a run. Its last weight then stands in, and meets zeros.
uint within(uint column) { return RAGGED ? min(column, product.columns - 1) : column; }

void decode_f32(uint index) {
  EACH_QUAD [[unroll]] for (uint i = 0; i < 4; ++i) {
    run[quad][i] = f32(4 * within(32 * index + 4 * quad + i));
  }
}

void decode_f16(uint index) {
  EACH_QUAD [[unroll]] for (uint i = 0; i < 4; ++i) {
    run[quad][i] = f16(2 * within(32 * index + 4 * quad + i));
  }
}

void decode_bf16(uint index) {
  EACH_QUAD {
    const uint first = u32(within(32 * index + 4 * quad) / 2 * 4);
    const uint second = u32(within(32 * index + 4 * quad + 2) / 2 * 4);
    run[quad] = uintBitsToFloat(uvec4(first << 16, first, second << 16, second) & 0xFFFF0000U);
  }
}

// A scale for each 128 columns comes first. Devices may flush subnormals, so none is made.
void decode_fp8(uint index) {
  const float scale = f32(index / 4 * 4);
  const uint codes = (product.columns + 127) / 128 * 4;
  EACH_QUAD {
    const uint at = codes + within(32 * index + 4 * quad) / 4 * 4;
    const uint word = u16(at) | u16(at + 2) << 16;
    const uvec4 size = byte_bits(word, 0, 7);
    const vec4 normal = uintBitsToFloat((size + (120 << 3)) << 20);
    const vec4 sign = 1 - 2 * vec4(byte_bits(word, 7, 1));
    run[quad] = mix(normal, vec4(size) / 512, lessThan(size, uvec4(8))) * sign * scale;
  }
}

void decode_bytes(uint offset, float scale) {
  EACH_QUAD run[quad] = signed_bytes(u32(offset + 4 * quad)) * scale;
}

// Twice the E2M1 magnitudes, a nibble each.
void decode_mxfp4(uint index) {
  const float scale = uintBitsToFloat(u8(17 * index) << 23) * 0.5;
  EACH_QUAD {
    const uvec4 codes = nibbles(17 * index + 1, quad);
    const vec4 size = vec4(uvec4(0xC8643210U) >> ((codes & 7) * 4) & 15);
    run[quad] = mix(size, -size, greaterThan(codes, uvec4(7))) * scale;
  }
}

// The sixteen values are the signed bytes of four words, which stay in registers.
void decode_iq4(uint offset, float scale) {
  EACH_QUAD {
    const uvec4 codes = nibbles(offset, quad);
    const bvec4 odd = notEqual(codes & 4, uvec4(0));
    const uvec4 words = mix(mix(uvec4(0xBFAD9881U), uvec4(0xF6EADDCFU), odd),
                            mix(uvec4(0x26190D01U), uvec4(0x71594535U), odd),
                            greaterThan(codes, uvec4(7)));
    run[quad] = vec4(ivec4(words << (24 - (codes & 3) * 8)) >> 24) * scale;
  }
}

void decode_q2_0(uint index) {
  const uint block = index / 2 * 18;
  const float scale = f16(block);
  EACH_QUAD {
    const uint word = u32(block + 2 + index % 2 * 8 + quad / 4 * 4);
    run[quad] = (vec4(spread(word, quad % 4 * 8, 2, 2)) - 1) * scale;
  }
}

// Q4_0 to Q5_1: a scale, perhaps an offset, perhaps a word of fifth bits, and then nibbles.
void decode_nibbles(uint index, uint width, bool has_offset) {
  const uint head = has_offset ? 4 : 2;
  const uint block = index * (head + 4 * width);
  const float scale = f16(block);
  const float offset = has_offset ? f16(block + 2) : -scale * (1 << (width - 1));
  EACH_QUAD {
    uvec4 codes = nibbles(block + head + 4 * (width - 4), quad);
    if (width == 5) codes |= spread(u32(block + head), 4 * quad, 1, 1) << 4;
    run[quad] = vec4(codes) * scale + offset;
  }
}
