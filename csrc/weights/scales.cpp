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

float from_e4m3(uint32_t bits) {
  if ((bits & 0x7F) == 0x7F) return NAN;
  const uint32_t size = bits & 0x7F;
  const float value = size < 8 ? static_cast<float>(size) * 0x1p-9F
                               : std::bit_cast<float>((size + ((127 - 7) << 3)) << 20);
  return (bits & 0x80) != 0 ? -value : value;
}

// For a divisor. One that is infinite must not pass for a factor of zero.
float inverse_of_float32(uint32_t bits) {
  const auto divisor = std::bit_cast<float>(bits);
  return std::isfinite(divisor) ? 1 / divisor : NAN;
}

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
    encoding<uint32_t, from_float32>("F32"), encoding<uint16_t, from_bfloat16>("BF16"),
    encoding<uint16_t, from_float16>("F16"), encoding<uint8_t, from_e8m0>("E8M0"),
    encoding<uint8_t, from_e4m3>("E4M3"),    encoding<uint32_t, inverse_of_float32>("1/F32"),
};

}  // namespace

Scales::Scales(const moe_scales& grid, int per_row)
    : grid_(grid),
      encoding_(
          std::find_if(std::begin(kEncodings), std::end(kEncodings),
                       [&](const Encoding& one) { return one.name == text_of(grid.format); })),
      per_row_(per_row) {
  require(encoding_ != std::end(kEncodings), "a tensor's scales have an unknown type");
  require(grid.tile_rows >= 1 && grid.first_row >= 0 && grid.offset <= INT64_MAX / 2 &&
              grid.columns >= 1 && per_row_ % grid.columns == 0,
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
    // From the end, so that none is overwritten before it is spread.
    const int share = per_row_ / grid_.columns;
    for (int tile = grid_.columns - 1; share > 1 && tile >= 0; --tile) {
      std::fill_n(scales + tile * share, share, float{scales[tile]});
    }
  }
}

}  // namespace moe
