// Instantiates the kernels of the formats in tables.h.
#include "kernels/formats/tables.h"

#include "kernels/block_matmul.h"
#include "kernels/table.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> table_formats() { return block_formats<Mxfp4, IQ4_NL, IQ4_XS>(); }

}  // namespace moe::kernels::MOE_ISA
