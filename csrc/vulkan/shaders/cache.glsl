// The elements of a KV cache, whose pages are laid out as on the host: a head's keys as
// [dimension][position], and then its values as [dimension / 32][position][dimension % 32].
#extension GL_EXT_shader_16bit_storage : require

layout(constant_id = 0) const uint KV = kKvFloat32;
layout(buffer_reference, buffer_reference_align = 2) buffer Halves { uint16_t at[]; };

uint key_place(uint position, uint dimension) { return 32 * dimension + position % 32; }
uint value_place(uint position, uint dimension, uint size) {
  return 32 * (size + dimension / 32 * 32 + position % 32) + dimension % 32;
}

float read_cache(Address cache, uint place) {
  if (KV == kKvFloat32) return Floats(cache).at[place];
  const uint stored = uint(Halves(cache).at[place]);
  return KV == kKvFloat16 ? unpackHalf2x16(stored).x : uintBitsToFloat(stored << 16);
}

uint nearest_even(uint word, uint dropped) {
  return (word + (1U << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped;
}

// packHalf2x16 may round either way, and the host's copy must get the same bits.
uint narrow(float value) {
  const uint word = floatBitsToUint(value);
  const uint size = word & 0x7FFFFFFF;
  if (size > 0x7F800000) return 0x7FFF;
  if (KV == kKvBfloat16) return nearest_even(word, 16);
  if (size >= 0x477FF000) return 0x7E00;  // not infinity, as kernels/cache_types.h explains
  const uint rounded = size < 0x38800000 ? uint(roundEven(abs(value) * 16777216))
                                         : nearest_even(size - 0x38000000, 13);
  return word >> 16 & 0x8000 | rounded;
}

void write_cache(Address cache, uint place, float value) {
  if (KV == kKvFloat32) {
    Floats(cache).at[place] = value;
  } else {
    Halves(cache).at[place] = uint16_t(narrow(value));
  }
}
