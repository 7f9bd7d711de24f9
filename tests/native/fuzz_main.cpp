// libFuzzer's way in. `.ci/sanitizers` builds it.
#include <cstdlib>
#include <iostream>

#include "check.h"

void moe::tests::check(bool holds, const std::string& claim) {
  if (holds) return;
  std::cerr << "FAILED: " << claim << '\n';
  std::abort();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  moe::tests::try_input({data, size});
  return 0;
}
