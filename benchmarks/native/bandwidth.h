// How fast some threads can read memory when they do nothing else: the limit of decoding.
#pragma once

#include "support/thread_pool.h"
#include "timing.h"

namespace moe::benchmarks {

inline constexpr size_t kPieceBytes = size_t{4} << 20;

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

// In bytes a second. It keeps the best of a few ways to read, since CPUs differ in how many streams
// they need. Each way's time is the median of `runs`.
inline double bandwidth(ThreadPool& pool, const uint8_t* data, size_t bytes, int runs) {
  const auto pieces = static_cast<int>(bytes / kPieceBytes);
  double best = 0;
  for (const auto way : {read<1>, read<2>, read<4>}) {
    const double seconds = median_seconds(runs, [&] {
      pool.run(pieces, [&](int piece, int /*thread*/) { way(data + piece * kPieceBytes); });
    });
    best = std::max(best, static_cast<double>(pieces * kPieceBytes) / seconds);
  }
  return best;
}

}  // namespace moe::benchmarks
