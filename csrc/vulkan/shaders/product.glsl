// What all product kernels share. Workgroups lie along rows in x, tokens in y and a stack in z.
layout(push_constant) uniform Arguments { ProductArguments product; };
layout(constant_id = 0) const uint FORMAT = 0;
layout(constant_id = 1) const bool RAGGED = false;  // the columns end inside a run

#define DECLARE(name, number) const uint name = number;
MOE_DEVICE_FORMATS(DECLARE)

const bool HAS_OFFSETS =
    FORMAT == Q4_1 || FORMAT == Q5_1 || FORMAT == Q2_K || FORMAT == Q4_K || FORMAT == Q5_K;
// Whether the halves of a run have different scales.
const bool HAS_HALVES = FORMAT == Q2_K || FORMAT == Q3_K || FORMAT == Q6_K || FORMAT == IQ2_XS ||
                        FORMAT == IQ2_S || FORMAT == IQ1_M || FORMAT == NVFP4;

#include "fields.glsl"
#include "small_blocks.glsl"
#include "large_blocks.glsl"

// The workgroup's own.
Address bias;
uint first_token;
uint tokens;

// Returns false if the workgroup has nothing to do.
bool find_work(uint most_tokens) {
  if (is_given(product.tiles)) {
    if (gl_WorkGroupID.y >= CountsAt(product.counts).are.tiles) return false;
    const Tile tile = Tiles(product.tiles).at[gl_WorkGroupID.y];
    weights = plus(tile.weights, product.weights.x);
    bias = is_given(product.bias) ? plus(tile.weights, product.bias.x) : Address(0);
    first_token = tile.first;
    tokens = tile.count;
    return true;
  }
  weights = plus(product.weights, gl_WorkGroupID.z * product.groups * product.group_bytes);
  bias = product.bias;
  first_token = gl_WorkGroupID.y * most_tokens;
  tokens = min(most_tokens, product.tokens - first_token);
  return true;
}

void turn_to(uint row) {
  group = row / 32 * product.group_bytes / 4;
  lane = row % 32;
}

// Where a token's inputs start, in quads. One past the last reads the last.
uint input_of(uint token) {
  uint row = first_token + min(token, tokens - 1);
  const uint pair = Words(or_else(product.order, product.inputs)).at[row];
  if (product.top_k != 0) row = pair / product.top_k;
  return (row * product.input_row_bytes + gl_WorkGroupID.z * product.input_step_bytes) / 16;
}

void write_output(uint token, uint row, float sum) {
  if (is_given(bias)) sum += Floats(bias).at[row];
  uint target = first_token + token;
  if (is_given(product.order) && product.top_k == 0) target = Words(product.order).at[target];
  const uint start = target * product.output_stride + gl_WorkGroupID.z * product.output_step;
  Floats(product.outputs).at[start + row] = sum;
}

void decode_codes(uint index) {
  const uint block = index / 8;
  const uint part = index % 8;
  offsets = vec2(0);
  if (FORMAT == INT8) decode_bytes(4 + 32 * index, f32(0));
  if (FORMAT == INT4) decode_int4(18 * index + 2, uintBitsToFloat(u16(18 * index) << 16));
  if (FORMAT == INT4_F32) decode_int4(20 * index + 4, f32(20 * index));
  if (FORMAT == MXFP4) decode_mxfp4(index);
  if (FORMAT == NVFP4) decode_nvfp4(index);
  if (FORMAT == IQ4_NL) decode_iq4(18 * index + 2, f16(18 * index));
  if (FORMAT == Q2_0) decode_q2_0(index);
  if (FORMAT == Q4_0 || FORMAT == Q4_1) decode_nibbles(index, 4);
  if (FORMAT == Q5_0 || FORMAT == Q5_1) decode_nibbles(index, 5);
  if (FORMAT == Q8_0) decode_bytes(34 * index + 2, f16(34 * index));
  if (FORMAT == Q2_K) decode_q2_k(84 * block, part);
  if (FORMAT == Q3_K) decode_q3_k(110 * block, part);
  if (FORMAT == Q4_K) decode_packed(144 * block, part, false);
  if (FORMAT == Q5_K) decode_packed(176 * block, part, true);
  if (FORMAT == Q6_K) decode_q6_k(210 * block, part);
  if (FORMAT == Q8_K) decode_bytes(292 * block + 4 + 32 * part, f32(292 * block));
  if (FORMAT == IQ4_XS) decode_iq4_xs(136 * block, part);
  if (FORMAT == IQ1_S) decode_iq1_s(50 * block, part);
  if (FORMAT == IQ1_M) decode_iq1_m(56 * block, part);
  if (FORMAT == IQ2_XXS) decode_iq2_xxs(66 * block, part);
  if (FORMAT == IQ2_XS) decode_iq2_xs(74 * block, part);
  if (FORMAT == IQ2_S) decode_iq2_s(82 * block, part);
  if (FORMAT == IQ3_XXS) decode_iq3_xxs(98 * block, part);
  if (FORMAT == IQ3_S) decode_iq3_s(110 * block, part);
}

#ifdef INTEGER_DOTS

// A run of weights or a block of activations. The factors are the scales and then the offsets of
// the one, or the scale and then the scaled sums of the other.
struct Run {
  ivec4 low;
  ivec4 high;
  vec4 factors;
};

Run decoded(uint index) {
  decode_codes(index);
  return Run(ivec4(codes[0], codes[1], codes[2], codes[3]),
             ivec4(codes[4], codes[5], codes[6], codes[7]), vec4(scales, offsets));
}

Run read_block(uint start, uint index) {
  WordQuads inputs = WordQuads(product.inputs);
  const uint first = start + index * (kBlockBytes / 16);
  return Run(ivec4(inputs.at[first]), ivec4(inputs.at[first + 1]),
             uintBitsToFloat(inputs.at[first + 2]));
}

int dots(ivec4 first, ivec4 second) {
  int sum = 0;
  UNROLLED(i, 4) sum += dotPacked4x8EXT(first[i], second[i]);
  return sum;
}

float times(Run own, Run block) {
  const ivec2 sums = ivec2(dots(own.low, block.low), dots(own.high, block.high));
  const vec2 factors = own.factors.xy * block.factors.x;
  const float sum = HAS_HALVES ? dot(vec2(sums), factors) : (sums.x + sums.y) * factors.x;
  return HAS_OFFSETS ? sum + dot(own.factors.zw, block.factors.yz) : sum;
}

#else

void decode(uint index) {
  if (FORMAT == F32) decode_f32(index);
  if (FORMAT == F16) decode_f16(index);
  if (FORMAT == BF16) decode_bf16(index);
  if (FORMAT == FP8) decode_fp8(index);
  if (FORMAT <= FP8) return;
  decode_codes(index);
  EACH_QUAD {
    run[quad] = signed_bytes(codes[quad]) * scales[quad / 4];
    if (HAS_OFFSETS) run[quad] += offsets[quad / 4];
  }
}

vec4 read_input(uint start, uint quad) {
  const vec4 values = Quads(product.inputs).at[start + quad];
  if (!RAGGED) return values;
  return mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(product.columns)));
}

#endif
