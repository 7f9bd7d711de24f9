// Instantiates the kernels of the formats in plain.h.
#include "kernels/formats/plain.h"

#include "kernels/block_matmul.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> plain_formats() {
  return block_formats<Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_K>();
}

}  // namespace moe::kernels::MOE_ISA
