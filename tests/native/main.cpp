// moe_tests [--engine-only] [--plans COUNT] [ISA...]
//
// The engine is tested on COUNT generated plans; nine have every kind of block. With any ISA named,
// it fails unless the CPU offers exactly those, so that a job cannot pass by quietly testing none.
// --engine-only leaves out the tests of single kernels, for a job that would only repeat them.
#include <atomic>
#include <iostream>

#include "check.h"
#include "kernels/kernels.h"

namespace {

// Relaxed, so that checks do not order the threads that ThreadSanitizer watches.
std::atomic<int> checks = 0;
std::atomic<int> failures = 0;

}  // namespace

void moe::tests::check(bool holds, const std::string& claim) {
  checks.fetch_add(1, std::memory_order_relaxed);
  if (!holds && ++failures <= 50) std::cout << "FAILED: " + claim + '\n' << std::flush;
}

int main(int count, char** values) {
  std::span arguments(values + 1, count - 1);
  const bool engine_only = !arguments.empty() && arguments[0] == std::string("--engine-only");
  if (engine_only) arguments = arguments.subspan(1);
  int plans = 1;
  if (arguments.size() >= 2 && arguments[0] == std::string("--plans")) {
    plans = std::stoi(arguments[1]);
    arguments = arguments.subspan(2);
  }
  std::string offered;
  std::string wanted;
  for (const auto* kernels : moe::kernels::available()) offered += kernels->isa + std::string(" ");
  for (const char* isa : arguments) wanted += isa + std::string(" ");
  moe::tests::check(wanted.empty() || wanted == offered, "the CPU offers " + wanted);
  if (!engine_only) moe::tests::test_kernels();
  moe::tests::test_threads();
  moe::tests::test_time_shares();
#ifdef MOE_COUNT_ALLOCATIONS
  moe::tests::test_allocation();
#endif
  for (int seed = 0; seed < plans; ++seed) {
    moe::tests::test_engine(seed);
    moe::tests::test_concurrency(seed);
    moe::tests::test_malformed_input(seed);
  }
  std::cout << offered << "- " << checks << " checks, " << failures << " failed\n";
  return failures == 0 ? 0 : 1;
}
