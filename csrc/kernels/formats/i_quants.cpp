// Instantiates the kernels of the formats in i_quants.h.
#include "kernels/formats/i_quants.h"

#include "kernels/block_matmul.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> i_formats() {
  return block_formats<IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S>();
}

}  // namespace moe::kernels::MOE_ISA
