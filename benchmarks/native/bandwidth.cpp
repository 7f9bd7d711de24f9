// bench_bandwidth THREADS prints how many bytes a second those threads can read from memory: the
// limit of decoding. It uses huge pages, as the weights do, and keeps the best of a few ways to
// read, since CPUs differ in how many streams they need.
#include <cstdio>
#include <cstring>
#include <string>

#include "platform/memory.h"
#include "support/thread_pool.h"
#include "timing.h"

namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr int kPieces = 256;

// One word of each cache line, which is enough to bring all of it.
template <int Streams>
void read(const uint8_t* piece) {
  constexpr size_t kStreamBytes = kPieceBytes / Streams;
  for (size_t at = 0; at < kStreamBytes; at += 64) {
    for (int stream = 0; stream < Streams; ++stream) {
      const uint8_t* line = piece + stream * kStreamBytes + at;
      __builtin_prefetch(line + 2048 / Streams);
      static_cast<void>(*static_cast<const volatile uint8_t*>(line));
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  moe::ThreadPool pool(count > 1 ? std::stoi(arguments[1]) : 1);
  const moe::platform::Memory memory(kPieces * kPieceBytes);
  std::memset(memory.data(), 1, kPieces * kPieceBytes);
  double best = 0;
  for (const auto way : {read<1>, read<2>, read<4>}) {
    const double seconds = moe::benchmarks::median_seconds(7, [&] {
      pool.run(kPieces,
               [&](int piece, int /*thread*/) { way(memory.data() + piece * kPieceBytes); });
    });
    best = std::max(best, kPieces * kPieceBytes / seconds);
  }
  std::printf("%.0f\n", best);
}
