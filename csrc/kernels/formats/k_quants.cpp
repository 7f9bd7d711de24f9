// Instantiates the kernels of the formats in k_quants.h.
#include "kernels/formats/k_quants.h"

#include "kernels/block_matmul.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> k_formats() { return block_formats<Q2_K, Q3_K, Q4_K, Q5_K, Q6_K>(); }

}  // namespace moe::kernels::MOE_ISA
