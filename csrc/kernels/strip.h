// How weights lie in memory: in strips of kLanes rows, one row to a vector lane.
//
// A block keeps its stored bytes and its fields keep their stored order, but each field is
// followed by the same field of the strip's other rows. A decoder therefore reads like scalar
// code for one row, at the offsets that the format's specification gives, and no kernel ever
// sums across lanes. With one lane, this is the stored layout, unless the format recodes its bits.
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

// Four words of each of four rows, to four lanes of four vectors.
inline void transpose_words(const uint8_t* rows, size_t stride, uint8_t* lanes) {
  using Words = uint32_t __attribute__((vector_size(16)));
  Words in[4];
  unroll<4>([&](int row) { in[row] = load<Words>(rows + row * stride); });
  const auto zip = [](Words a, Words b, int i) { return Words{a[i], b[i], a[i + 1], b[i + 1]}; };
  unroll<2>([&](auto half) {
    const Words even = zip(in[0], in[2], 2 * half);
    const Words odd = zip(in[1], in[3], 2 * half);
    store(lanes + 8 * half * kLanes, zip(even, odd, 0));
    store(lanes + (8 * half + 4) * kLanes, zip(even, odd, 2));
  });
}

// One field of `lanes` rows.
template <Field Shape>
inline void interleave_field(const uint8_t* rows, size_t stride, int lanes, uint8_t* field) {
  constexpr int kTransposed = kLanes >= 4 && Shape.width == 4 ? Shape.bytes / 16 * 16 : 0;
  const int first = lanes == kLanes ? kTransposed : 0;
  for (int at = 0; at < first; at += 16) {
    unroll<kLanes / 4>([&](int four) {
      transpose_words(rows + 4 * four * stride + at, stride, field + at * kLanes + 16 * four);
    });
  }
  for (int at = first; at < Shape.bytes; at += Shape.width) {
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(field + at * kLanes + lane * Shape.width, rows + lane * stride + at, Shape.width);
    }
  }
}

template <class F>
inline void interleave_strip(const uint8_t* rows, size_t stride, int lanes, uint8_t* strip) {
  // The rows are read side by side, in an order that the CPU does not foresee.
  for (size_t at = 0; at < stride * lanes; at += kCacheLine) __builtin_prefetch(rows + at);
  size_t start = 0;
  if constexpr (kBlockBytes<F> <= 4) {
    constexpr Field kRun{kCacheLine, F::kFields[0].width};  // of a float format's tiny blocks
    for (; start + kRun.bytes <= stride; start += kRun.bytes) {
      interleave_field<kRun>(rows + start, stride, lanes, strip + start * kLanes);
    }
  }
  for (; start < stride; start += kBlockBytes<F>) {
    unroll<kFieldCount<F>>([&](auto index) {
      constexpr Field kField = F::kFields[index];
      const size_t at = start + field_offset<F>(index);
      interleave_field<kField>(rows + at, stride, lanes, strip + at * kLanes);
    });
  }
  if constexpr (requires { F::recode(strip); }) {
    for (size_t at = 0; at < stride; at += kBlockBytes<F>) F::recode(strip + at * kLanes);
  }
}

// Every Expert that is read on demand passes through this, so it runs near the speed of a copy.
template <class F>
MOE_KERNEL void interleave(const Stored& stored, uint8_t* group) {
  const size_t stride = row_bytes<F>(stored.columns);
  if (stored.rows < kRowGroup) std::memset(group, 0, stride * kRowGroup);
  for (int first = 0; first < stored.rows; first += kLanes) {
    const uint8_t* rows = stored.bytes + first * stride;
    if (stored.rows - first >= kLanes) {
      interleave_strip<F>(rows, stride, kLanes, group + first * stride);  // unrolls
    } else {
      interleave_strip<F>(rows, stride, stored.rows - first, group + first * stride);
    }
  }
}

template <class F>
size_t join_strips(const uint8_t* group_end, int columns, uint8_t* joined_end) {
  const size_t stride = row_bytes<F>(columns);
  const uint8_t* group = group_end - stride * kRowGroup;
  uint8_t* joined = joined_end - stride * kRowGroup;
  for (int first = 0; first < kRowGroup; first += kLanes) {
    for (size_t start = 0; start < stride; start += kBlockBytes<F>) {
      unroll<kFieldCount<F>>([&](auto index) {
        constexpr Field kField = F::kFields[index];
        const size_t field = start + field_offset<F>(index);
        for (size_t at = field; at < field + kField.bytes; at += kField.width) {
          std::memcpy(joined + at * kRowGroup + first * kField.width,
                      group + first * stride + at * kLanes, kLanes * kField.width);
        }
      });
    }
  }
  return stride * kRowGroup;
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
