// The parts of one instruction set's table, each compiled in a file of its own so that builds
// run in parallel. kernels.h describes them.
#pragma once

#include "kernels/kernels.h"

namespace moe::kernels::MOE_ISA {

std::span<const Format> plain_formats();
std::span<const Format> table_formats();
std::span<const Format> k_formats();
std::span<const Format> i_formats();
std::span<const Format> scaled_formats();
std::span<const Format> float_formats();
std::span<const KvFormat> float_caches();
extern const KvFormat kQ8Cache;
void merge_partials(float* totals, const float* partials, int count, int head_size);
void quantize(const float* values, int width, QuantizedBlock* blocks);
void rms_norm(const float* values, const float* weight, int width, float epsilon, float* out);
void add_scaled(float* total, const float* values, float scale, int width);
void add_products(float* total, const float* first, const float* second, int width);
float dot(const float* first, const float* second, int width);
void activate(const Gating& gating, const float* gate, const float* up, int width, float* out);
void sigmoid_gate(const float* gate, const float* values, int width, float* out);
void soft_cap(float* values, int width, float cap);
void delta_rule(const DeltaStep& step);
void scan(const ScanStep& step);
void add_to_mean(SoftmaxMean& mean, const float* scores, const float* values);
float row_maximum(const float* values, int width);
float exponentials(const float* values, int width, float shift, float scale, float* out);
size_t contenders(const Race& race, int32_t* tokens);

}  // namespace moe::kernels::MOE_ISA
