#include "tensors.h"

#include <filesystem>
#include <fstream>

#include "random_weights.h"

namespace moe::tests {
namespace {

// The file is a run of regions. Each holds blocks of one format, or one sort of value.
constexpr size_t kRegionBytes = 256 << 10;

struct Kind {
  const char* name;
  bool scaled;
};
// One for each way of laying weights out; kernels_test.cpp has every format.
constexpr Kind kKinds[] = {{"F32", false},  {"F16", false},  {"BF16", false}, {"Q8_0", false},
                           {"Q4_0", false}, {"Q4_K", false}, {"INT8", true},  {"MXFP4", true},
                           {"FP8", true},   {"NVFP4", true}};
constexpr int kFloatKinds = 3;
enum Region { kScales = std::size(kKinds), kNegatives, kZerosAndOnes, kPositives };

const kernels::Format& format_of(const Kind& kind) {
  return *find_format(*kernels::available().back(), kind.name, kind.scaled);
}

struct TemporaryFile {
  std::string path = (std::filesystem::temp_directory_path() /
                      ("moe-tests-" + std::to_string(std::random_device()())))
                         .string();

  TemporaryFile() {
    Random random(3);
    std::ofstream file(path, std::ios::binary);
    const auto write = [&](const auto& values) {
      file.write(reinterpret_cast<const char*>(values.data()), kRegionBytes);
    };
    for (const Kind& kind : kKinds) {
      const kernels::Format& format = format_of(kind);
      const size_t blocks = kRegionBytes / format.block_bytes + 1;
      write(BlockPool(format, random).stored(blocks * format.block_weights, random));
    }
    write(std::vector<float>(kRegionBytes / sizeof(float), 0x1p-6F));
    write(std::vector<float>(kRegionBytes / sizeof(float), -0.05F));
    std::vector<int32_t> bits(kRegionBytes / sizeof(int32_t));
    for (int32_t& bit : bits) bit = static_cast<int32_t>(random() % 2);
    write(bits);
    std::vector<int64_t> positives(kRegionBytes / sizeof(int64_t));
    for (int64_t& value : positives) value = static_cast<int64_t>(random() % 4 + 1);
    write(positives);
  }
  ~TemporaryFile() {
    std::error_code ignored;
    std::filesystem::remove(path, ignored);
  }
};

moe_tensor tensor_in(size_t region, const char* format, int rows, int columns, uint64_t bytes) {
  moe_tensor tensor{"generated", {}, 0, rows, columns, 0, region * kRegionBytes, bytes, {}, {}};
  Choices::set_text(tensor.format, format);
  return tensor;
}

moe_tensor weights(size_t kind, int rows, int columns, uint32_t shift) {
  const kernels::Format& format = format_of(kKinds[kind]);
  const uint64_t bytes = static_cast<uint64_t>(int64_t{rows} * columns) * format.block_bytes;
  moe_tensor tensor = tensor_in(kind, format.name, rows, columns, bytes / format.block_weights);
  if (tensor.bytes < kRegionBytes) {
    tensor.offset +=
        shift % (kRegionBytes - tensor.bytes) / format.block_bytes * format.block_bytes;
  }
  if (kKinds[kind].scaled) {
    const int per_row = Matrix{&format, 1, std::max(columns, 1), 0}.scales_per_row();
    tensor.scales = {"F32", 0, shift % 2 == 0 ? 1 : 16, per_row, 3, kScales * kRegionBytes};
    if (format.block_weights == 64)
      tensor.factor = {"F32", 0, 1 << 30, 1, 0, kNegatives * kRegionBytes};
  }
  return tensor;
}

}  // namespace

const char* weight_file() {
  static const TemporaryFile file;
  return file.path.c_str();
}

moe_tensor Tensors::stored(int rows, int columns, bool transposed) {
  size_t kind = choices_.random() % std::size(kKinds);
  if (columns % format_of(kKinds[kind]).block_weights != 0) kind %= kFloatKinds;
  moe_tensor tensor = weights(kind, rows, columns, choices_.random());
  tensor.transposed = transposed ? 1 : 0;
  return edited(tensor);
}

moe_tensor Tensors::matrix(int rows, int columns) {
  const bool transposed = choices_.random() % 8 == 0 && rows % kernels::kRowGroup == 0;
  return transposed ? stored(columns, rows, true) : stored(rows, columns, false);
}

moe_tensor Tensors::table(int rows, int columns) { return stored(rows, columns, false); }

moe_tensor Tensors::vector(int length) {
  const size_t kind = choices_.random() % kFloatKinds;
  return edited(weights(kind, 1, length, choices_.random()));
}

moe_tensor Tensors::negative_vector(int length) {
  return edited(tensor_in(kNegatives, "F32", 1, length, length * sizeof(float)));
}

moe_tensor Tensors::zeros_and_ones(int count) {
  return edited(tensor_in(kZerosAndOnes, "I32", 1, count, count * sizeof(int32_t)));
}

moe_tensor Tensors::positive_integers(int count) {
  return edited(tensor_in(kPositives, "I64", 1, count, count * sizeof(int64_t)));
}

moe_tensor Tensors::edited(moe_tensor tensor) {
  const Edit* edit = choices_.next();
  if (edit == nullptr) return tensor;
  moe_scales& scales = edit->field / 16 % 4 == 3 ? tensor.factor : tensor.scales;
  int32_t* const small[] = {&tensor.file, &tensor.rows,      &tensor.columns, &tensor.transposed,
                            &scales.file, &scales.tile_rows, &scales.columns, &scales.first_row};
  uint64_t* const large[] = {&tensor.offset, &tensor.bytes, &scales.offset};
  constexpr const char* kNames[] = {"", "F16", "BF16", "E8M0", "I32", "I64", "far too long a name"};
  const auto bits = static_cast<uint32_t>(edit->value);
  const size_t field = edit->field % 16;
  if (field < 8) *small[field] = edit->changed(*small[field]);
  if (field >= 8 && field < 11) *large[field - 8] = edit->changed(*large[field - 8]);
  if (field == 11) Choices::set_text(tensor.format, kNames[bits % std::size(kNames)]);
  if (field == 12) Choices::set_text(scales.format, kNames[bits % std::size(kNames)]);
  if (field == 13) tensor = weights(bits % std::size(kKinds), tensor.rows, tensor.columns, 0);
  if (field == 14) tensor.offset = bits % ((kPositives + 1) * kRegionBytes);
  if (field == 15) std::swap(tensor.rows, tensor.columns), tensor.transposed ^= 1;
  return tensor;
}

}  // namespace moe::tests
