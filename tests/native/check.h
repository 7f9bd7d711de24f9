// All that the native tests need of a framework, which would have to be cross-compiled too.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace moe::tests {

// Reports a failure, and goes on. Any thread may call it.
void check(bool holds, const std::string& claim);

void test_kernels();
void test_allocation();
void test_threads();
void test_time_shares();
// Each of these takes the seed of a plan.
void test_engine(uint32_t seed);
void test_concurrency(uint32_t seed);
void test_malformed_input(uint32_t seed);

// The fuzz target. A plan is refused as it is described, or some later call fails, or all runs.
enum class Fate { kRefused, kFailed, kRan };
Fate try_input(std::span<const uint8_t> input);

}  // namespace moe::tests
