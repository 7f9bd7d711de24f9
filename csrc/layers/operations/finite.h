// How a pass notices values that are not finite, and what it says of them.
#pragma once

#include <cmath>
#include <string>

#include "kernels/kernels.h"
#include "support/error.h"

namespace moe {

// The row must be padded. A row whose squares overflow does not count as finite, since no norm
// could read it.
inline bool is_finite_row(const kernels::Kernels& kernels, const float* values, int width) {
  return std::isfinite(kernels.dot(values, values, width));
}

inline Error not_finite(const std::string& place, const char* other_cause = "") {
  return {MOE_NOT_FINITE, place + " gave a value that is not finite; `moe-sdk inspect --verify` " +
                              "lists damaged weights" + other_cause};
}

}  // namespace moe
