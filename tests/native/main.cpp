// moe_tests [ISA...] fails unless the CPU offers exactly these instruction sets, so that a job
// cannot pass by quietly testing none.
#include <iostream>

#include "check.h"
#include "kernels/kernels.h"

namespace {

int checks = 0;
int failures = 0;

}  // namespace

void moe::tests::check(bool holds, const std::string& claim) {
  ++checks;
  if (!holds && ++failures <= 50) std::cout << "FAILED: " << claim << '\n';
}

int main(int count, char** arguments) {
  std::string offered;
  std::string wanted;
  for (const auto* kernels : moe::kernels::available()) offered += kernels->isa + std::string(" ");
  for (const char* isa : std::span(arguments + 1, count - 1)) wanted += isa + std::string(" ");
  moe::tests::check(wanted.empty() || wanted == offered, "the CPU offers " + wanted);
  moe::tests::test_kernels();
  moe::tests::test_allocation();
  std::cout << offered << "- " << checks << " checks, " << failures << " failed\n";
  return failures == 0 ? 0 : 1;
}
