// The faster cores of a CPU that has two kinds. A job ends with its slowest piece, so a thread on
// an efficiency core holds up all the others.
#pragma once

#include <string>
#include <vector>

namespace moe::platform {

struct PerformanceCores {
  int count = 0;         // physical ones; 0 if all that this process may use are alike
  std::vector<int> ids;  // of their logical CPUs, as the system numbers them
};

PerformanceCores performance_cores();

// Moves the calling thread to them, or asks for that where the system allows no more.
void keep_to(const PerformanceCores& cores) noexcept;

#ifdef __linux__
// As a sysfs at `root` describes the CPUs that are `allowed`.
PerformanceCores performance_cores(const std::string& root, const std::vector<int>& allowed);
#endif

}  // namespace moe::platform
