// How weights lie in memory: in strips of kLanes rows, one row to a vector lane.
//
// A block keeps its stored bytes and its fields keep their stored order, but each field is
// followed by the same field of the strip's other rows. A decoder therefore reads like scalar
// code for one row, at the offsets that the format's specification gives, and no kernel ever
// sums across lanes. With one lane, this is exactly the stored layout.
#pragma once

#include "kernels/simd.h"

namespace moe::kernels::MOE_ISA {

// A run of a block's bytes that is read `width` bytes at a time: 1, 2 or 4.
struct Field {
  int bytes;
  int width;
};

// One block of each row of a strip.
struct Block {
  const uint8_t* bytes;

  const uint8_t* at(int offset) const { return bytes + offset * kLanes; }
  U32 u8(int offset) const { return load_u8(at(offset)); }
  U32 u16(int offset) const { return load_u16(at(offset)); }
  U32 u32(int offset) const { return load<U32>(at(offset)); }
  F32 f16(int offset) const { return load_f16(at(offset)); }
  F32 f32(int offset) const { return load<F32>(at(offset)); }
};

template <class F>
inline constexpr int kFieldCount = sizeof F::kFields / sizeof(Field);

template <class F>
constexpr int field_offset(int field) {
  int offset = 0;
  for (int i = 0; i < field; ++i) offset += F::kFields[i].bytes;
  return offset;
}

template <class F>
inline constexpr int kBlockBytes = field_offset<F>(kFieldCount<F>);

template <class F>
inline size_t row_bytes(int columns) {
  return static_cast<size_t>(columns / F::kWeights) * kBlockBytes<F>;
}

template <class F>
inline size_t group_bytes(int columns) {
  return row_bytes<F>(columns) * kRowGroup;
}

// The block that holds `column` in the strip that holds `row`.
template <class F>
inline Block block_at(const uint8_t* weights, int columns, int row, int column) {
  return {weights + (row - row % kLanes) * row_bytes<F>(columns) + row_bytes<F>(column) * kLanes};
}

template <class F>
MOE_KERNEL void interleave(const Stored& stored, uint8_t* group) {
  const uint8_t* bytes = stored.bytes;
  const int rows = stored.rows;
  const size_t stride = row_bytes<F>(stored.columns);
  if (rows < kRowGroup) std::memset(group, 0, stride * kRowGroup);
  for (int first = 0; first < rows; first += kLanes) {
    const int lanes = smaller(kLanes, rows - first);
    for (size_t start = 0; start < stride; start += kBlockBytes<F>) {
      uint8_t* block = group + first * stride + start * kLanes;
      for (int lane = 0; lane < lanes; ++lane) {
        const uint8_t* source = bytes + (first + lane) * stride + start;
        unroll<kFieldCount<F>>([&](auto index) {
          constexpr Field kField = F::kFields[index];
          constexpr int kStart = field_offset<F>(index);
          for (int at = kStart; at < kStart + kField.bytes; at += kField.width) {
            std::memcpy(block + at * kLanes + lane * kField.width, source + at, kField.width);
          }
        });
      }
    }
  }
}

template <class Input>
inline const Input* input_of(const Product& product, int token) {
  const int row = product.gather != nullptr ? product.gather[token] : token;
  return reinterpret_cast<const Input*>(product.inputs + row * product.input_bytes);
}

inline float* output_of(const Product& product, int token, int row) {
  return product.outputs + token * product.output_stride + row;
}

}  // namespace moe::kernels::MOE_ISA
