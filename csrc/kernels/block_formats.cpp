// Instantiates the kernels of the block formats.
#include "kernels/block_matmul.h"
#include "kernels/formats/k_quants.h"
#include "kernels/formats/plain.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> block_formats() {
  static constexpr Format kFormats[] = {
      block_format<Q8_0>(),
      block_format<Mxfp4>(),
      block_format<Q4_K>(),
      block_format<Q6_K>(),
  };
  return kFormats;
}

}  // namespace moe::kernels::MOE_ISA
