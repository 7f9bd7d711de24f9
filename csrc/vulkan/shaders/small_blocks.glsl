// Decoders of the formats whose blocks hold 64 weights at most. Each gets the number of a run.

// A float matrix may end inside a run. Its last weight then stands in, and meets zeros.
uint within(uint column) { return RAGGED ? min(column, product.columns - 1) : column; }

void decode_f32(uint index) {
  EACH_QUAD UNROLLED(i, 4) run[quad][i] = f32(4 * within(32 * index + 4 * quad + i));
}

void decode_f16(uint index) {
  EACH_QUAD UNROLLED(i, 4) run[quad][i] = f16(2 * within(32 * index + 4 * quad + i));
}

void decode_bf16(uint index) {
  EACH_QUAD {
    const uint first = u32(within(32 * index + 4 * quad) / 2 * 4);
    const uint second = u32(within(32 * index + 4 * quad + 2) / 2 * 4);
    run[quad] = uintBitsToFloat(uvec4(first << 16, first, second << 16, second) & 0xFFFF0000U);
  }
}

// Devices may flush subnormals, so none is made.
vec4 e4m3_sizes(uvec4 sizes) {
  return mix(uintBitsToFloat((sizes + (120 << 3)) << 20), vec4(sizes) / 512,
             lessThan(sizes, uvec4(8)));
}

// A scale for each 128 columns comes first.
void decode_fp8(uint index) {
  const float scale = f32(index / 4 * 4);
  const uint first = (product.columns + 127) / 128 * 4;
  EACH_QUAD {
    const uint at = first + within(32 * index + 4 * quad) / 4 * 4;
    const uvec4 bytes = uvec4(u16(at) | u16(at + 2) << 16) >> uvec4(0, 8, 16, 24);
    run[quad] = e4m3_sizes(bytes & 127) * (1 - 2 * vec4(bytes >> 7 & 1)) * scale;
  }
}

void decode_bytes(uint offset, float scale) {
  scales = vec2(scale);
  EACH_QUAD codes[quad] = u32(offset + 4 * quad);
}

// Twice the values of E2M1, whose sizes are then 0, 1, 2, 3, 4, 6, 8 and 12.
uint doubled_e2m1(uint stored) {
  const uint large = stored & byte_bits(stored, 2, 1) * 3;
  const uint sizes = byte_bits(stored, 0, 3) + large + (large & large << 1);
  return with_signs(sizes, byte_bits(stored, 3, 1));
}

void decode_mxfp4(uint index) {
  scales = vec2(uintBitsToFloat(u8(17 * index) << 23) * 0.5);
  EACH_QUAD codes[quad] = doubled_e2m1(nibbles(17 * index + 1, quad));
}

// The row's factor comes first.
void decode_nvfp4(uint index) {
  const uint block = 4 + index / 2 * 36;
  scales = e4m3_sizes(uvec4(u32(block) >> index % 2 * 16) >> uvec4(0, 8, 0, 0) & 127).xy;
  scales *= 0.5 * f32(0);
  EACH_QUAD {
    const uint stored = u32(block + 4 + index % 2 * 16 + quad / 4 * 8 + quad % 2 * 4);
    codes[quad] = doubled_e2m1(byte_bits(stored, quad % 4 / 2 * 4, 4));
  }
}

// The sixteen values are the signed bytes of four words, which stay in registers.
void decode_iq4(uint offset, float scale) {
  scales = vec2(scale);
  EACH_QUAD {
    const uvec4 stored = uvec4(nibbles(offset, quad)) >> uvec4(0, 8, 16, 24) & 15;
    const bvec4 odd = notEqual(stored & 4, uvec4(0));
    const uvec4 words = mix(mix(uvec4(0xBFAD9881U), uvec4(0xF6EADDCFU), odd),
                            mix(uvec4(0x26190D01U), uvec4(0x71594535U), odd),
                            greaterThan(stored, uvec4(7)));
    codes[quad] = packed_bytes(ivec4(words >> (stored & 3) * 8));
  }
}

void decode_q2_0(uint index) {
  const uint block = index / 2 * 18;
  scales = vec2(f16(block));
  EACH_QUAD {
    const uint word = u32(block + 2 + index % 2 * 8 + quad / 4 * 4);
    codes[quad] = minus(spread(word >> quad % 4 * 8, 2), kOnes);
  }
}

void decode_int4(uint offset, float scale) {
  scales = vec2(scale);
  EACH_QUAD codes[quad] = minus(nibbles(offset, quad), 8 * kOnes);
}

// Q4_0 to Q5_1: a scale, perhaps an offset, perhaps a word of fifth bits, and then nibbles.
void decode_nibbles(uint index, uint width) {
  const uint head = HAS_OFFSETS ? 4 : 2;
  const uint block = index * (head + 4 * width);
  scales = vec2(f16(block));
  if (HAS_OFFSETS) offsets = vec2(f16(block + 2));
  EACH_QUAD {
    codes[quad] = nibbles(block + head + 4 * (width - 4), quad);
    if (width == 5) codes[quad] |= spread(u32(block + head) >> 4 * quad, 1) << 4;
    if (!HAS_OFFSETS) codes[quad] = minus(codes[quad], kOnes << (width - 1));
  }
}
