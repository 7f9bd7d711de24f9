// Functions of one value, for gates that are too few to be worth a kernel.
#pragma once

#include <cmath>

namespace moe {

inline float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

// From 20 on, float32 cannot tell it from its argument.
inline float softplus(float value) { return value > 20 ? value : std::log1p(std::exp(value)); }

}  // namespace moe
