// Turns most of the kernels' unrolled loops into plain ones, which compile in a fraction of the
// time. MOE_ROLL_LOOPS includes this ahead of each kernel, for builds that are never timed.
#pragma once

namespace moe::kernels::MOE_ISA {

// A lambda whose parameter is an int, and not `auto`, does not need its index to be a constant.
template <class Body>
concept TakesInt = requires {
  &Body::operator();
};

// Being more constrained, this is chosen over the `unroll` of kernels/simd.h.
template <int Count, int Index = 0, TakesInt Body>
inline void unroll(Body&& body) {
  for (int index = Index; index < Count; ++index) body(index);
}

}  // namespace moe::kernels::MOE_ISA
