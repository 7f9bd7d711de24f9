// Integer formats of safetensors files, whose scales come in a tensor of their own.
#include "kernels/block_matmul.h"
#include "kernels/formats/plain.h"
#include "kernels/formats/tables.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {
namespace {

// Moves each of eight nibbles into a byte of its own.
uint64_t spread_nibbles(uint64_t nibbles) {
  nibbles = (nibbles | nibbles << 16) & 0x0000FFFF0000FFFF;
  nibbles = (nibbles | nibbles << 8) & 0x00FF00FF00FF00FF;
  return (nibbles | nibbles << 4) & 0x0F0F0F0F0F0F0F0F;
}

// Here a byte holds two neighbours. The nibbles have to be moved anyway, so they go where GGUF
// has them, with the exponent in front, and one decoder serves both orders.
MOE_KERNEL void interleave_mxfp4_pairs(const Stored& stored, uint8_t* group) {
  if (stored.rows < kRowGroup) std::memset(group, 0, group_bytes<Mxfp4>(stored.columns));
  const uint8_t* source = stored.bytes;
  const float* scale = stored.scales;
  for (int row = 0; row < stored.rows; ++row) {
    const int lane = row % kLanes;
    uint8_t* block = group + (row - lane) * row_bytes<Mxfp4>(stored.columns);
    for (int column = 0; column < stored.columns; column += Mxfp4::kWeights) {
      block[lane] = static_cast<uint8_t>(as<uint32_t>(*scale++) >> 23);
      unroll<2>([&](int half) {
        const uint64_t codes = spread_nibbles(load<uint32_t>(source + 4 * half)) |
                               spread_nibbles(load<uint32_t>(source + 8 + 4 * half)) << 4;
        uint8_t* first = block + (1 + 8 * half) * kLanes + 4 * lane;
        store(first, static_cast<uint32_t>(codes));
        store(first + 4 * kLanes, static_cast<uint32_t>(codes >> 32));
      });
      source += Mxfp4::kWeights / 2;
      block += kBlockBytes<Mxfp4> * kLanes;
    }
  }
}

constexpr Format mxfp4_pairs() {
  Format format = block_format<Mxfp4>();
  format.block_bytes = Mxfp4::kWeights / 2;
  format.scale_columns = Mxfp4::kWeights;
  format.interleave = interleave_mxfp4_pairs;
  return format;
}

// An INT8 row group is its rows' scales, and then their codes.
constexpr size_t kScaleBytes = kRowGroup * sizeof(float);

size_t int8_group_bytes(int columns) { return kScaleBytes + group_bytes<Int8>(columns); }

void interleave_int8(const Stored& stored, uint8_t* group) {
  std::memset(group, 0, kScaleBytes);
  std::memcpy(group, stored.scales, stored.rows * sizeof(float));
  interleave<Int8>(stored, group + kScaleBytes);
}

void multiply_int8(const Product& product) {
  Product codes = product;
  codes.weights += kScaleBytes;
  multiply_blocks<Int8>(codes);
  for (int token = 0; token < product.tokens; ++token) {
    for (int row = 0; row < kRowGroup; row += kLanes) {
      float* sums = output_of(product, token, row);
      store(sums, load<F32>(sums) * load<F32>(product.weights + row * sizeof(float)));
    }
  }
}

void read_int8_row(const uint8_t* group, int columns, int row, float* values) {
  read_block_row<Int8>(group + kScaleBytes, columns, row, values);
  const auto scale = load<float>(group + row * sizeof(float));
  for (int column = 0; column < columns; ++column) values[column] *= scale;
}

}  // namespace

std::span<const Format> scaled_formats() {
  static constexpr Format kFormats[] = {
      mxfp4_pairs(),
      {Int8::kName, Int8::kWeights, kBlockBytes<Int8>, kWholeRow, true, int8_group_bytes,
       interleave_int8, multiply_int8, read_int8_row, join_strips<Int8>},
  };
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA
