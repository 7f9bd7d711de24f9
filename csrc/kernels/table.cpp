#include "kernels/table.h"

#define MOE_QUOTE(name) #name
#define MOE_NAME_OF(name) MOE_QUOTE(name)

namespace moe::kernels::MOE_ISA {

extern const Kernels kTable = {
    .isa = MOE_NAME_OF(MOE_ISA),
    .block_formats = block_formats,
    .float_formats = float_formats,
    .kv_formats = kv_formats,
    .merge_partial = merge_partial,
    .quantize = quantize,
    .rms_norm = rms_norm,
    .add_scaled = add_scaled,
    .silu_gate = silu_gate,
    .maximum = row_maximum,
    .exponentials = exponentials,
};

}  // namespace moe::kernels::MOE_ISA
