#include "kernels/table.h"

#define MOE_QUOTE(name) #name
#define MOE_NAME_OF(name) MOE_QUOTE(name)

namespace moe::kernels::MOE_ISA {

constexpr FormatFamily kFamilies[] = {
    float_formats, plain_formats, table_formats, k_formats, i_formats, scaled_formats,
};

extern const Kernels kTable = {
    .isa = MOE_NAME_OF(MOE_ISA),
    .format_families = kFamilies,
    .float_caches = float_caches,
    .q8_cache = &kQ8Cache,
    .merge_partials = merge_partials,
    .quantize = quantize,
    .rms_norm = rms_norm,
    .add_scaled = add_scaled,
    .add_products = add_products,
    .dot = dot,
    .activate = activate,
    .sigmoid_gate = sigmoid_gate,
    .soft_cap = soft_cap,
    .delta_rule = delta_rule,
    .scan = scan,
    .add_to_mean = add_to_mean,
    .maximum = row_maximum,
    .exponentials = exponentials,
    .contenders = contenders,
};

}  // namespace moe::kernels::MOE_ISA
