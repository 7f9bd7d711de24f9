// Integer formats whose scales, or some of them, come in a tensor of their own.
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

// Each of these gives the bits that a block has for a scale, which is exact in that type.
uint32_t to_e8m0(float scale) { return as<uint32_t>(scale) >> 23; }
uint32_t to_bfloat16(float scale) { return as<uint32_t>(scale) >> 16; }
uint32_t to_float32(float scale) { return as<uint32_t>(scale); }
uint32_t to_unsigned_e4m3(float scale) {
  if (scale >= 0 && scale < 0x1p-6F) return static_cast<uint32_t>(scale * 0x1p9F);
  return scale > 0 && scale <= 448 ? (as<uint32_t>(scale) >> 20) - ((127 - 7) << 3) : 0x7F;
}

// In safetensors a byte holds two neighbours. The nibbles have to be moved anyway, so they go where
// GGUF has them, behind their scales, and one decoder serves both orders.
template <class F, uint32_t (*Narrow)(float)>
MOE_KERNEL void interleave_pairs(const Stored& stored, uint8_t* group) {
  constexpr int kHeadBytes = F::kFields[0].bytes;
  constexpr int kCodeBytes = F::kShape.weights / 2;  // of a group
  if (stored.rows < kRowGroup) std::memset(group, 0, group_bytes<F>(stored.columns));
  const uint8_t* source = stored.bytes;
  const float* scale = stored.scales;
  for (int row = 0; row < stored.rows; ++row) {
    const int lane = row % kLanes;
    uint8_t* block = group + (row - lane) * row_bytes<F>(stored.columns);
    for (int column = 0; column < stored.columns; column += F::kWeights) {
      uint32_t head = 0;
      unroll<kGroupsPerBlock<F>>([&](int index) {
        head |= Narrow(*scale++) << 8 * index;
        unroll<kCodeBytes / 8>([&](int part) {
          const uint64_t codes = spread_nibbles(load<uint32_t>(source + 4 * part)) |
                                 spread_nibbles(load<uint32_t>(source + kCodeBytes / 2 + 4 * part))
                                     << 4;
          uint8_t* first = block + (kHeadBytes + kCodeBytes * index + 8 * part) * kLanes + 4 * lane;
          store(first, static_cast<uint32_t>(codes));
          store(first + 4 * kLanes, static_cast<uint32_t>(codes >> 32));
        });
        source += kCodeBytes;
      });
      std::memcpy(block + kHeadBytes * lane, &head, kHeadBytes);
      block += kBlockBytes<F> * kLanes;
    }
  }
}

template <class F>
constexpr Format in_pairs(Format format, void (*interleave)(const Stored&, uint8_t*)) {
  format.block_bytes = F::kWeights / 2;
  format.scale_columns = F::kShape.weights;
  format.interleave = interleave;
  return format;
}

// A row group that is a factor for each of its rows, and then blocks of F.
template <class F>
struct WithFactors {
  static constexpr size_t kFactorBytes = kRowGroup * sizeof(float);

  static size_t bytes(int columns) { return kFactorBytes + group_bytes<F>(columns); }

  static void multiply(const Product& product) {
    Product blocks = product;
    blocks.weights += kFactorBytes;
    multiply_blocks<F>(blocks);
    for (int token = 0; token < product.tokens; ++token) {
      for (int row = 0; row < kRowGroup; row += kLanes) {
        float* sums = output_of(product, token, row);
        store(sums, load<F32>(sums) * load<F32>(product.weights + row * sizeof(float)));
      }
    }
  }

  static void read_row(const uint8_t* group, int columns, int row, float* values) {
    read_block_row<F>(group + kFactorBytes, columns, row, values);
    const auto factor = load<float>(group + row * sizeof(float));
    for (int column = 0; column < columns; ++column) values[column] *= factor;
  }

  static constexpr Format format(int scale_columns, void (*interleave)(const Stored&, uint8_t*)) {
    return {F::kName, F::kWeights, kBlockBytes<F>, scale_columns, true,
            bytes,    interleave,  multiply,       read_row,      join_strips<F>};
  }
};

void interleave_int8(const Stored& stored, uint8_t* group) {
  std::memset(group, 0, WithFactors<Int8>::kFactorBytes);
  std::memcpy(group, stored.scales, stored.rows * sizeof(float));
  interleave<Int8>(stored, group + WithFactors<Int8>::kFactorBytes);
}

// The decoder has no time to look for scales that are NaN or negative, so one spoils the factors.
template <void (*InterleaveBlocks)(const Stored&, uint8_t*)>
void interleave_nvfp4(const Stored& stored, uint8_t* group) {
  uint8_t* blocks = group + WithFactors<Nvfp4>::kFactorBytes;
  InterleaveBlocks(stored, blocks);
  U32 marks{};
  for (size_t at = 0; at < group_bytes<Nvfp4>(stored.columns); at += kBlockBytes<Nvfp4> * kLanes) {
    const U32 scales = Block{blocks + at}.u32(0);
    marks |= scales | (scales + 0x01010101);
  }
  const bool is_sound = max_lanes(as<I32>((marks & 0x80808080) >> 1)) == 0;
  const F32 factor = is_sound ? splat(stored.factor) : splat(kInfinity);
  for (int row = 0; row < kRowGroup; row += kLanes) store(group + row * sizeof(float), factor);
}

}  // namespace

std::span<const Format> scaled_formats() {
  static constexpr Format kNvfp4 =
      WithFactors<Nvfp4>::format(0, interleave_nvfp4<interleave<Nvfp4>>);
  static constexpr Format kFormats[] = {
      in_pairs<Mxfp4>(block_format<Mxfp4>(), interleave_pairs<Mxfp4, to_e8m0>),
      in_pairs<Int4<2>>(block_format<Int4<2>>(), interleave_pairs<Int4<2>, to_bfloat16>),
      in_pairs<Int4<4>>(block_format<Int4<4>>(), interleave_pairs<Int4<4>, to_float32>),
      in_pairs<Nvfp4>(kNvfp4, interleave_nvfp4<interleave_pairs<Nvfp4, to_unsigned_e4m3>>),
      kNvfp4,
      WithFactors<Int8>::format(kWholeRow, interleave_int8),
  };
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA
