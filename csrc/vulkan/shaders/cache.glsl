// One KV head of a page, laid out as on the host.
//
// In floats it is keys as [dimension][slot], and then values as [dimension / 32][slot][32].
// kernels/q8_attention.cpp describes q8. With ROWS, each slot has one row, whose first values
// serve as the value too; kernels/q8_rows.h describes those in q8.
#extension GL_EXT_shader_16bit_storage : require

layout(constant_id = 0) const uint KV = kKvFloat32;
layout(constant_id = 1) const uint SIZE = 32;
layout(constant_id = 2) const uint VALUE_SIZE = 32;
layout(constant_id = 3) const bool ROWS = false;
layout(buffer_reference, buffer_reference_align = 2) buffer Halves { uint16_t at[]; };

const uint BLOCKS = (SIZE + 31) / 32;
const uint kKeyBias = 0x80808080;

// These count elements.
uint key_place(uint slot, uint dimension) {
  return ROWS ? slot * SIZE + dimension : 32 * dimension + slot;
}
uint value_place(uint slot, uint dimension) {
  return ROWS ? key_place(slot, dimension)
              : 32 * (SIZE + dimension / 32 * 32 + slot) + dimension % 32;
}

// For q8. These two count halves, and the values' scale comes after the keys' blocks.
uint scale_place(uint slot, uint block) {
  return ROWS ? 17 * (slot * BLOCKS + block) + 16 : 32 * block + slot;
}
uint row_code_place(uint slot, uint dimension) {
  return 17 * (slot * BLOCKS + dimension / 32) + dimension % 32 / 2;
}
// These two count words, of four dimensions of a key or of four slots of a value.
uint key_word(uint slot, uint quad) { return 16 * (BLOCKS + 1) + 32 * quad + slot; }
uint value_word(uint slot, uint dimension) {
  return key_word(0, SIZE / 4) + dimension / 32 * 256 + slot / 4 * 32 + dimension % 32;
}

float scale_of(uint stored) { return uintBitsToFloat(stored << 15); }

// The entry of the Hadamard matrix by which q8 turns each block. The matrix is its own inverse.
float hadamard(uint row, uint column) {
  return bitCount(row & column & 31) % 2 == 0 ? 0.176776695 : -0.176776695;
}
