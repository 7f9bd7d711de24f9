// Decoders of the formats with blocks of 256 weights. Each gets the offset of a block and the
// number of one of its eight runs. kernels/formats describes the fields.

uint byte_of(uint offset, uint index) {
  return bits(u32(offset + index / 4 * 4), index % 4 * 8, 8);
}

// The low two bits of Q2_K and Q3_K.
uint crumbs(uint offset, uint index, uint quad) {
  return byte_bits(u32(offset + index / 4 * 32 + 4 * quad), index % 4 * 2, 2);
}

void decode_q2_k(uint block, uint index) {
  const uvec2 stored = uvec2(byte_of(block, 2 * index), byte_of(block, 2 * index + 1));
  scales = f16(block + 80) * vec2(stored & 15);
  offsets = -f16(block + 82) * vec2(stored >> 4);
  EACH_QUAD codes[quad] = crumbs(block + 16, index, quad);
}

void decode_q3_k(uint block, uint index) {
  UNROLLED(side, 2) {
    const uint part = 2 * index + side;
    const uint scale = bits(byte_of(block + 96, part % 8), part / 8 * 4, 4) |
                       bits(byte_of(block + 104, part % 4), part / 4 * 2, 2) << 4;
    scales[side] = f16(block + 108) * (scale - 32.0);
  }
  EACH_QUAD {
    const uint high = byte_bits(u32(block + 4 * quad), index, 1);
    codes[quad] = minus(crumbs(block + 32, index, quad) | high << 2, 4 * kOnes);
  }
}

// Q4_K, and Q5_K with its fifth bits.
void decode_packed(uint block, uint index, bool fifth) {
  const uint shift = index % 4 * 8;
  const uvec2 own = uvec2(u32(block + 4), u32(block + 8)) >> shift;
  const uvec2 borrowed = uvec2(u32(block + 12) >> shift) >> uvec2(0, 4) & 15 | (own >> 6 & 3) << 4;
  const vec2 small = vec2(index < 4 ? own & 63 : borrowed);
  scales = vec2(small.x * f16(block));
  offsets = vec2(-small.y * f16(block + 2));
  const uint low = block + (fifth ? 48 : 16) + index / 2 * 32;
  EACH_QUAD {
    codes[quad] = byte_bits(u32(low + 4 * quad), index % 2 * 4, 4);
    if (fifth) codes[quad] |= byte_bits(u32(block + 16 + 4 * quad), index, 1) << 4;
  }
}

void decode_q6_k(uint block, uint index) {
  scales = f16(block + 208) * signed_bytes(u32(block + 192 + index / 2 * 4) >> index % 2 * 16).xy;
  EACH_QUAD {
    const uint low = u32(block + index / 4 * 64 + index % 2 * 32 + 4 * quad);
    const uint high = crumbs(block + 128, index, quad);
    codes[quad] = minus(byte_bits(low, index % 4 / 2 * 4, 4) | high << 4, 32 * kOnes);
  }
}

void decode_iq4_xs(uint block, uint index) {
  const uint scale = bits(u32(block + 4), 4 * index, 4) | bits(u16(block + 2), 2 * index, 2) << 4;
  decode_iq4(block + 8 + 16 * index, f16(block) * (scale - 32.0));
}

// A codebook's entry has a nibble for each weight, which is the rank of its magnitude.
uint ranks(uint entry, uint nibble) {
  return byte_bits(Words(product.codebook).at[entry], 4 * nibble, 3);
}

// The small scales of these formats all mean 2n + 1.
vec2 odd_scales(float factor, uvec2 small) { return factor * vec2(2 * small + 1); }

// Weights are -1, 0 or 1, plus or minus an eighth; codes count in eighths.
uint iq1_codes(uint entry, uint quad, uint is_less) {
  return minus(8 * ranks(entry, quad % 2), (7 + 2 * is_less) * kOnes);
}

void decode_iq1_s(uint block, uint index) {
  const uint low = u32(block + 2 + 4 * index);
  const uint rest = u16(block + 34 + 2 * index);
  scales = odd_scales(f16(block) / 8, uvec2(bits(rest, 12, 3)));
  EACH_QUAD {
    const uint entry = bits(low, quad / 2 * 8, 8) | bits(rest, quad / 2 * 3, 3) << 8;
    codes[quad] = iq1_codes(entry, quad, rest >> 15);
  }
}

void decode_iq1_m(uint block, uint index) {
  uint factor = 0;
  UNROLLED(word, 4) factor |= u16(block + 48 + 2 * word) >> 12 << 4 * word;
  const uint small = u16(block + 48 + index / 2 * 2) >> index % 2 * 6;
  scales = odd_scales(unpackHalf2x16(factor).x / 8, uvec2(small, small >> 3) & 7);
  const uint low = u32(block + 4 * index);
  const uint rest = u32(block + 32 + index / 2 * 4) >> index % 2 * 4;
  EACH_QUAD {
    const uint entry = bits(low, quad / 2 * 8, 8) | bits(rest, quad / 2 * 8, 3) << 8;
    codes[quad] = iq1_codes(entry, quad, bits(rest, quad / 2 * 8 + 3, 1));
  }
}

// Signs are recoded at load, as kernels/formats/i_quants.h describes.
uint even_signs(uint parities) { return parities & 0x0FFFFFFF ^ parities << 4; }

// `signs` are those of the whole run.
void set_quad(uint quad, uint sizes, uint signs) {
  codes[quad] = with_signs(sizes, byte_bits(signs, quad % 2 * 4 + quad / 2, 1));
}

// Magnitudes are 8, 25 and 43, in eighths.
void set_iq2_quad(uint quad, uint entry, uint signs) {
  const uint rank = ranks(entry, quad % 2);
  set_quad(quad, 8 * kOnes + 17 * rank + byte_bits(rank, 1, 1), signs);
}

void decode_iq2_xxs(uint block, uint index) {
  const uint entries = u32(block + 2 + 8 * index);
  const uint rest = u32(block + 6 + 8 * index);
  scales = odd_scales(f16(block) / 8, uvec2(rest >> 28));
  EACH_QUAD set_iq2_quad(quad, bits(entries, quad / 2 * 8, 8), even_signs(rest));
}

void decode_iq2_xs(uint block, uint index) {
  const uint low = u32(block + 2 + 8 * index);
  const uint rest = u32(block + 6 + 8 * index);
  scales = odd_scales(f16(block) / 8, uvec2(u8(block + 66 + index)) >> uvec2(0, 4) & 15);
  EACH_QUAD {
    const uint entry = bits(low, quad / 2 * 8, 8) | bits(rest, 28 + quad / 2, 1) << 8;
    set_iq2_quad(quad, entry, even_signs(rest));
  }
}

void decode_iq2_s(uint block, uint index) {
  const uint low = u32(block + 2 + 4 * index);
  const uint signs = u32(block + 34 + 4 * index);
  const uint high = u8(block + 66 + index);
  scales = odd_scales(f16(block) / 8, uvec2(u8(block + 74 + index)) >> uvec2(0, 4) & 15);
  EACH_QUAD {
    set_iq2_quad(quad, bits(low, quad / 2 * 8, 8) | bits(high, quad / 2 * 2, 2) << 8, signs);
  }
}

// Magnitudes are 2 to 26 in steps of 4, then 31, in halves.
void decode_iq3_xxs(uint block, uint index) {
  const uint rest = u32(block + 66 + 4 * index);
  scales = odd_scales(f16(block) / 2, uvec2(rest >> 28));
  EACH_QUAD {
    const uint rank = ranks(byte_of(block + 2 + 8 * index, quad), 0);
    set_quad(quad, 4 * rank + 2 * kOnes + byte_bits(rank + kOnes, 3, 1), even_signs(rest));
  }
}

void decode_iq3_s(uint block, uint index) {
  const uint high = u32(block + 66 + index / 4 * 4) >> index % 4;
  const uint signs = u32(block + 74 + 4 * index);
  scales = odd_scales(f16(block), uvec2(bits(u32(block + 106), 4 * index, 4)));
  EACH_QUAD {
    const uint ninth = bits(high, quad % 4 * 8 + quad / 4 * 4, 1);
    set_quad(quad, 2 * ranks(byte_of(block + 2 + 8 * index, quad) | ninth << 8, 0) + kOnes, signs);
  }
}
