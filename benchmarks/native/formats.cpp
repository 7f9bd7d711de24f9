// bench_formats THREADS [ISA [FORMAT...]] times each format's product with a matrix far larger than
// the caches, in billions of multiply-adds a second.
//
// The last column is one token again, with the rows left in file order and each group
// interleaved as it is used. It is the price of not doing that once, at load.
#include <cstdio>
#include <string>

#include "layers/operations/products.h"
#include "random_weights.h"
#include "timing.h"

namespace {

using namespace moe;
using benchmarks::median_seconds;
using kernels::kRowGroup;

constexpr int kColumns = 1024;
constexpr int kMostTokens = 128;
constexpr size_t kMatrixBytes = size_t{160} << 20;

void time_format(const Compute& compute, const kernels::Format& format) {
  tests::Random random(1);
  const int groups = static_cast<int>(kMatrixBytes / format.group_bytes(kColumns));
  Matrix matrix{&format, groups * kRowGroup, kColumns};
  const double weights = static_cast<double>(matrix.rows) * kColumns;
  const auto stored = tests::BlockPool(format, random).stored(static_cast<size_t>(weights), random);
  const auto scales = tests::random_scales(matrix, random);
  const platform::Memory memory(matrix.bytes());
  tests::interleave(matrix, stored, scales, memory.data());

  const platform::Memory scratch(size_t{64} << 20);
  Arena arena(scratch.data());
  const Activations input(arena, kMostTokens, kColumns);
  const Rows outputs(arena, kMostTokens * compute.pool.size(), kRowGroup);
  auto* staging = arena.take<uint8_t>(matrix.group_bytes * compute.pool.size());
  for (int token = 0; token < kMostTokens; ++token) {
    std::copy_n(tests::normal_values(kColumns, 1, random).data(), kColumns, input.floats[token]);
    compute.kernels.quantize(input.floats[token], kColumns, input.quantized(token));
  }

  const auto rate = [&](int tokens, bool in_file_order) {
    const double seconds = median_seconds(tokens > 16 ? 1 : 5, [&] {
      compute.pool.run(groups, [&](int group, int thread) {
        Matrix view = matrix;
        view.data += group * matrix.group_bytes;
        if (in_file_order) {
          const size_t row = static_cast<size_t>(group) * kRowGroup;
          view.data = staging + thread * matrix.group_bytes;
          format.interleave({&stored[row * matrix.stored_row_bytes()], kRowGroup, kColumns,
                             scales.data() + row * matrix.scales_per_row()},
                            staging + thread * matrix.group_bytes);
        }
        multiply_group(compute, {&view}, 0, input, {0, tokens}, outputs[thread * kMostTokens],
                       outputs.stride);
      });
    });
    return weights * tokens / seconds / 1e9;
  };
  const double single = rate(1, false);
  std::printf("%-8s%c%7.1f%7.1f", format.name, format.scale_columns != 0 ? '*' : ' ',
              single * static_cast<double>(matrix.bytes()) / weights, single);
  for (const int tokens : {2, 4, 8, 16, kMostTokens}) std::printf("%7.1f", rate(tokens, false));
  std::printf("%12.1f\n", rate(1, true));
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments, arguments + count);
  ThreadPool pool(count > 1 ? std::stoi(words[1]) : 1);
  const auto* table = count > 2 ? kernels::find_kernels(words[2]) : kernels::available().front();
  if (table == nullptr) return std::puts("this CPU lacks that instruction set"), 1;
  std::printf("%s, %d threads; * has its scales in another tensor\n", table->isa, pool.size());
  std::puts("format      GB/s 1 token     2      4      8     16    128  file order");
  for (const auto family : table->format_families) {
    for (const kernels::Format& format : family()) {
      if (count <= 3 || std::find(words.begin(), words.end(), format.name) != words.end()) {
        time_format({*table, pool}, format);
      }
    }
  }
}
