#include "weights/scales.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "support/error.h"

namespace moe {

struct Scales::Encoding {
  const char* name;
  size_t bytes;
  void (*widen)(const uint8_t* stored, int count, float* scales);
};

namespace {

float from_float16(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  if (exponent == 31) return NAN;
  const auto digits = static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0));
  return std::ldexp((bits & 0x8000) != 0 ? -digits : digits, std::max(exponent, 1) - 25);
}

// It has no zero: 0 means 2^-127, a subnormal. 255 means NaN, and comes out infinite.
float from_e8m0(uint32_t bits) { return std::bit_cast<float>(bits == 0 ? 1U << 22 : bits << 23); }

float from_float32(uint32_t bits) { return std::bit_cast<float>(bits); }
float from_bfloat16(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

template <class Bits, float (*Widen)(uint32_t)>
constexpr Scales::Encoding encoding(const char* name) {
  return {name, sizeof(Bits), [](const uint8_t* stored, int count, float* scales) {
            for (int i = 0; i < count; ++i) {
              Bits bits;
              std::memcpy(&bits, stored + i * sizeof bits, sizeof bits);
              scales[i] = Widen(bits);
            }
          }};
}

constexpr Scales::Encoding kEncodings[] = {
    encoding<uint32_t, from_float32>("F32"),
    encoding<uint16_t, from_bfloat16>("BF16"),
    encoding<uint16_t, from_float16>("F16"),
    encoding<uint8_t, from_e8m0>("E8M0"),
};

}  // namespace

Scales::Scales(const moe_scales& grid, const Matrix& matrix)
    : grid_(grid),
      encoding_(
          std::find_if(std::begin(kEncodings), std::end(kEncodings),
                       [&](const Encoding& one) { return one.name == text_of(grid.format); })),
      per_row_(matrix.scales_per_row()) {
  require(encoding_ != std::end(kEncodings), "scales must be F32, F16, BF16 or E8M0");
  require(grid.tile_rows >= 1 && grid.first_row >= 0 && grid.offset <= INT64_MAX / 2 &&
              (grid.columns == 1 || grid.columns == per_row_),
          "a tensor's scales do not fit it");
}

uint64_t Scales::grid_row(int row) const {
  return (static_cast<uint64_t>(grid_.first_row) + row) / grid_.tile_rows;
}

size_t Scales::row_bytes() const { return grid_.columns * encoding_->bytes; }

platform::ByteRange Scales::range(int first_row, int rows) const {
  return {grid_.offset + grid_row(first_row) * row_bytes(),
          (grid_row(first_row + rows - 1) - grid_row(first_row) + 1) * row_bytes()};
}

size_t Scales::most_bytes(int rows) const { return (rows / grid_.tile_rows + 2) * row_bytes(); }

void Scales::widen(const uint8_t* stored, int first_row, int rows, float* scales) const {
  for (int row = first_row; row < first_row + rows; ++row, scales += per_row_) {
    encoding_->widen(stored + (grid_row(row) - grid_row(first_row)) * row_bytes(), grid_.columns,
                     scales);
    std::fill(scales + grid_.columns, scales + per_row_, scales[0]);
  }
}

}  // namespace moe
