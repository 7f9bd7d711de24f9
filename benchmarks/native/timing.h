#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace moe::benchmarks {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

template <class Work>
double median_seconds(int runs, const Work& work) {
  std::vector<double> seconds(runs);
  for (double& run : seconds) run = seconds_of(work);
  return median(seconds);
}

}  // namespace moe::benchmarks
