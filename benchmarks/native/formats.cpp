// bench_formats THREADS [ISA [FORMAT...]] times each format's product with a matrix far larger than
// the caches, in billions of multiply-adds a second.
//
// The first column is the bytes that one token reads in a second, over what the threads read when
// they do nothing else. The last column is one token again, with the rows left in file order and
// each group interleaved as it is used. It is the price of not doing that once, at load.
#include <cstdio>
#include <string>

#include "large_matrix.h"

namespace {

using namespace moe;
using benchmarks::LargeMatrix;

void time_format(const Compute& compute, const kernels::Format& format) {
  const LargeMatrix matrix(compute, format);
  const auto rate = [&](int tokens, bool in_file_order) {
    std::vector<double> runs(tokens > 16 ? 1 : 5);
    for (double& run : runs) run = matrix.rate(tokens, in_file_order);
    return benchmarks::median(runs);
  };
  std::vector<double> shares(15);
  for (double& share : shares)
    share = matrix.rate(1) * 1e9 * matrix.bytes_per_weight() / matrix.bandwidth();
  const double single = rate(1, false);
  std::printf("%-8s%c%6.0f%%%7.1f", format.name, format.scale_columns != 0 ? '*' : ' ',
              100 * benchmarks::median(shares), single);
  for (const int tokens : {2, 4, 8, 16, LargeMatrix::kMostTokens}) {
    std::printf("%7.1f", rate(tokens, false));
  }
  std::printf("%12.1f\n", rate(1, true));
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments, arguments + count);
  ThreadPool pool(count > 1 ? std::stoi(words[1]) : 1);
  const auto* table = count > 2 ? kernels::find_kernels(words[2]) : kernels::available().front();
  if (table == nullptr) return std::puts("this CPU lacks that instruction set"), 1;
  std::printf("%s, %d threads; * has its scales in another tensor\n", table->isa, pool.size());
  std::puts("format    memory 1 token     2      4      8     16    128  file order");
  for (const auto family : table->format_families) {
    for (const kernels::Format& format : family()) {
      if (count <= 3 || std::find(words.begin(), words.end(), format.name) != words.end()) {
        time_format({*table, pool}, format);
      }
    }
  }
}
