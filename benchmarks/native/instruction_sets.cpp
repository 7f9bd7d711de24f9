// bench_instruction_sets THREADS [FORMAT...] compares the default instruction set with the CPU's
// other vector ones, for each format at 1, 4 and 16 tokens.
//
// Each figure is the default's speed over the other's, as the median of alternating runs. "same"
// means that both run one kernel.
#include <cstdio>
#include <string>

#include "large_matrix.h"

namespace {

using namespace moe;
using benchmarks::LargeMatrix;

constexpr int kRounds = 15;
constexpr int kTokenCounts[] = {1, 4, 16};

// Prints the format's line, and returns its least figure.
double compare(ThreadPool& pool, std::span<const kernels::Kernels* const> tables,
               const kernels::Format& format) {
  LargeMatrix matrix({*tables.front(), pool}, format);
  double least = INFINITY;
  std::printf("%-8s%c", format.name, format.scale_columns != 0 ? '*' : ' ');
  for (const kernels::Kernels* table : tables.subspan(1)) {
    const kernels::Format& rival = *find_format(*table, format.name, format.scale_columns != 0);
    if (rival.multiply == format.multiply) {
      std::printf("%21s", "same");
      continue;
    }
    std::vector<double> by_count[std::size(kTokenCounts)];
    for (int round = 0; round < kRounds; ++round) {
      // Each set goes first in every other round.
      double rates[2][std::size(kTokenCounts)];
      for (const int turn : {round % 2, 1 - round % 2}) {
        matrix.lay_out_as(turn == 0 ? format : rival);
        std::ranges::transform(kTokenCounts, rates[turn],
                               [&](int tokens) { return matrix.rate(tokens); });
      }
      for (size_t i = 0; i < std::size(kTokenCounts); ++i)
        by_count[i].push_back(rates[0][i] / rates[1][i]);
    }
    std::printf("   ");
    for (const std::vector<double>& ratios : by_count) {
      least = std::min(least, benchmarks::median(ratios));
      std::printf("%6.2f", benchmarks::median(ratios));
    }
  }
  std::puts("");
  return least;
}

}  // namespace

int main(int count, char** arguments) {
  const std::vector<std::string> words(arguments, arguments + count);
  ThreadPool pool(count > 1 ? std::stoi(words[1]) : 1);
  const auto tables = kernels::available().first(kernels::available().size() - 1);
  if (tables.size() < 2) return std::puts("this CPU has no two vector instruction sets"), 0;
  std::printf("%s, %d threads; * has its scales in another tensor\n%9s", tables.front()->isa,
              pool.size(), "");
  for (const kernels::Kernels* table : tables.subspan(1)) std::printf("%21s", table->isa);
  std::printf("\n%-9s", "tokens");
  for (size_t other = 1; other < tables.size(); ++other) std::printf("%9d%6d%6d", 1, 4, 16);
  std::puts("");
  double least = INFINITY;
  for (const auto family : tables.front()->format_families) {
    for (const kernels::Format& format : family()) {
      if (count <= 2 || std::find(words.begin(), words.end(), format.name) != words.end()) {
        least = std::min(least, compare(pool, tables, format));
      }
    }
  }
  std::printf("the least is %.2f\n", least);
}
