#include "weights/scales.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "support/error.h"

namespace moe {

struct Scales::Encoding {
  const char* name;
  size_t bytes;
  float (*widen)(uint32_t bits);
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

constexpr Scales::Encoding kEncodings[] = {
    {"F32", 4, [](uint32_t bits) { return std::bit_cast<float>(bits); }},
    {"BF16", 2, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); }},
    {"F16", 2, from_float16},
    {"E8M0", 1, from_e8m0},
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

void Scales::read(const platform::File& file, int first_row, int rows,
                  std::vector<float>& scales) const {
  const auto grid_row = [&](int row) {
    return (static_cast<uint64_t>(grid_.first_row) + first_row + row) / grid_.tile_rows;
  };
  const size_t row_bytes = grid_.columns * encoding_->bytes;
  std::vector<uint8_t> stored((grid_row(rows - 1) - grid_row(0) + 1) * row_bytes);
  file.read(grid_.offset + grid_row(0) * row_bytes, stored.size(), stored.data());

  scales.clear();
  for (int row = 0; row < rows; ++row) {
    const uint8_t* first = stored.data() + (grid_row(row) - grid_row(0)) * row_bytes;
    for (int column = 0; column < per_row_; ++column) {
      uint32_t bits = 0;
      std::memcpy(&bits, first + (grid_.columns == 1 ? 0 : column) * encoding_->bytes,
                  encoding_->bytes);
      scales.push_back(encoding_->widen(bits));
    }
  }
}

}  // namespace moe
