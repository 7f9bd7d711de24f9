// bench_bandwidth THREADS prints how many bytes a second those threads can read from memory. It
// uses huge pages, as the weights do.
#include "bandwidth.h"

#include <cstdio>
#include <cstring>
#include <string>

#include "platform/memory.h"

int main(int count, char** arguments) {
  constexpr size_t kBytes = size_t{1} << 30;
  moe::ThreadPool pool(count > 1 ? std::stoi(arguments[1]) : 1);
  const moe::platform::Memory memory(kBytes);
  std::memset(memory.data(), 1, kBytes);
  std::printf("%.0f\n", moe::benchmarks::bandwidth(pool, memory.data(), kBytes, 7));
}
