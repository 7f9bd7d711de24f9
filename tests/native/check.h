// All that the native tests need of a framework, which would have to be cross-compiled too.
#pragma once

#include <string>

namespace moe::tests {

// Reports a failure, and goes on.
void check(bool holds, const std::string& claim);

void test_kernels();
void test_allocation();

}  // namespace moe::tests
