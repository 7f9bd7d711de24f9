// Decoders of the formats with blocks of 256 weights. Each gets the offset of a block and the
// number of one of its eight runs. kernels/formats describes the fields.

uint byte_of(uint offset, uint index) {
  return bits(u32(offset + index / 4 * 4), index % 4 * 8, 8);
}

// The low two bits of Q2_K and Q3_K.
uvec4 crumbs(uint offset, uint index, uint quad) {
  return byte_bits(u32(offset + index / 4 * 32 + 4 * quad), index % 4 * 2, 2);
}

void decode_q2_k(uint block, uint index) {
  const vec2 factors = vec2(f16(block + 80), f16(block + 82));
  EACH_QUAD {
    const uint scales = byte_of(block, 2 * index + quad / 4);
    run[quad] = vec4(crumbs(block + 16, index, quad)) * (factors.x * (scales & 15)) -
                factors.y * (scales >> 4);
  }
}

void decode_q3_k(uint block, uint index) {
  const float factor = f16(block + 108);
  EACH_QUAD {
    const uint part = 2 * index + quad / 4;
    const uint scale = bits(byte_of(block + 96, part % 8), part / 8 * 4, 4) |
                       bits(byte_of(block + 104, part % 4), part / 4 * 2, 2) << 4;
    const uvec4 high = byte_bits(u32(block + 4 * quad), index, 1);
    run[quad] = (vec4(crumbs(block + 32, index, quad) | high << 2) - 4) * (factor * (scale - 32.0));
  }
}

// Q4_K, and Q5_K with its fifth bits.
void decode_packed(uint block, uint index, bool fifth) {
  const uint shift = index % 4 * 8;
  const uvec2 own = uvec2(u32(block + 4), u32(block + 8)) >> shift;
  const uvec2 borrowed = uvec2(u32(block + 12) >> shift) >> uvec2(0, 4) & 15 | (own >> 6 & 3) << 4;
  const vec2 scales = vec2(index < 4 ? own & 63 : borrowed) * vec2(f16(block), f16(block + 2));
  const uint low = block + (fifth ? 48 : 16) + index / 2 * 32;
  EACH_QUAD {
    uvec4 codes = byte_bits(u32(low + 4 * quad), index % 2 * 4, 4);
    if (fifth) codes |= byte_bits(u32(block + 16 + 4 * quad), index, 1) << 4;
    run[quad] = vec4(codes) * scales.x - scales.y;
  }
}

void decode_q6_k(uint block, uint index) {
  const float factor = f16(block + 208);
  EACH_QUAD {
    const int scale = int(byte_of(block + 192, 2 * index + quad / 4) << 24) >> 24;
    const uint low = u32(block + index / 4 * 64 + index % 2 * 32 + 4 * quad);
    const uvec4 high = crumbs(block + 128, index, quad);
    const uvec4 codes = byte_bits(low, index % 4 / 2 * 4, 4) | high << 4;
    run[quad] = (vec4(codes) - 32) * (factor * scale);
  }
}

void decode_iq4_xs(uint block, uint index) {
  const uint scale = bits(u32(block + 4), 4 * index, 4) | bits(u16(block + 2), 2 * index, 2) << 4;
  decode_iq4(block + 8 + 16 * index, f16(block) * (scale - 32.0));
}

// A codebook's entry has a nibble for each weight, which is the rank of its magnitude.
uvec4 ranks(uint entry, uint nibble) {
  return byte_bits(Words(product.codebook).at[entry], 4 * nibble, 3);
}

vec4 iq2_sizes(uint entry, uint quad) {
  return vec4(uvec4(0x2B1908) >> (ranks(entry, quad % 2) * 8) & 0xFF) / 8;
}

// Signs are recoded at load, as kernels/formats/i_quants.h describes.
uint even_signs(uint parities) { return parities & 0x0FFFFFFF ^ parities << 4; }

// `signs` are those of the whole run. A small scale n means 2n + 1.
void set_quad(uint quad, vec4 sizes, uint signs, float factor, uint scale) {
  const bvec4 negative = bvec4(byte_bits(signs, quad % 2 * 4 + quad / 2, 1));
  run[quad] = mix(sizes, -sizes, negative) * (factor * (2 * scale + 1));
}

void decode_iq2_xxs(uint block, uint index) {
  const uint entries = u32(block + 2 + 8 * index);
  const uint rest = u32(block + 6 + 8 * index);
  EACH_QUAD {
    set_quad(quad, iq2_sizes(bits(entries, quad / 2 * 8, 8), quad), even_signs(rest), f16(block),
             rest >> 28);
  }
}

void decode_iq2_xs(uint block, uint index) {
  const uint low = u32(block + 2 + 8 * index);
  const uint rest = u32(block + 6 + 8 * index);
  const uint scales = u8(block + 66 + index);
  EACH_QUAD {
    const uint entry = bits(low, quad / 2 * 8, 8) | bits(rest, 28 + quad / 2, 1) << 8;
    set_quad(quad, iq2_sizes(entry, quad), even_signs(rest), f16(block),
             bits(scales, quad / 4 * 4, 4));
  }
}

void decode_iq2_s(uint block, uint index) {
  const uint low = u32(block + 2 + 4 * index);
  const uint signs = u32(block + 34 + 4 * index);
  const uint high = u8(block + 66 + index);
  const uint scales = u8(block + 74 + index);
  EACH_QUAD {
    const uint entry = bits(low, quad / 2 * 8, 8) | bits(high, quad / 2 * 2, 2) << 8;
    set_quad(quad, iq2_sizes(entry, quad), signs, f16(block), bits(scales, quad / 4 * 4, 4));
  }
}

// Magnitudes are 4 to 52 in steps of 8, then 62, in quarters.
void decode_iq3_xxs(uint block, uint index) {
  const uint rest = u32(block + 66 + 4 * index);
  EACH_QUAD {
    const uvec4 rank = ranks(byte_of(block + 2 + 8 * index, quad), 0);
    const vec4 sizes = mix(vec4(2 * rank + 1), vec4(15.5), equal(rank, uvec4(7)));
    set_quad(quad, sizes, even_signs(rest), f16(block), rest >> 28);
  }
}

void decode_iq3_s(uint block, uint index) {
  const uint high = u32(block + 66 + index / 4 * 4) >> index % 4;
  const uint signs = u32(block + 74 + 4 * index);
  const uint scale = bits(u32(block + 106), 4 * index, 4);
  EACH_QUAD {
    const uint ninth = bits(high, quad % 4 * 8 + quad / 4 * 4, 1);
    const uvec4 rank = ranks(byte_of(block + 2 + 8 * index, quad) | ninth << 8, 0);
    set_quad(quad, vec4(2 * rank + 1), signs, f16(block), scale);
  }
}
