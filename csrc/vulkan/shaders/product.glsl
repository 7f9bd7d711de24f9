// What both product kernels share. Workgroups lie along rows in x, tokens in y and a stack in z.
// Weights are decoded to floats, and activations are never rounded.
layout(push_constant) uniform Arguments { ProductArguments product; };
layout(constant_id = 0) const uint FORMAT = 0;
layout(constant_id = 1) const bool RAGGED = false;  // the columns end inside a run

layout(buffer_reference, buffer_reference_align = 16) buffer Tiles { Tile at[]; };

#define DECLARE(name, number) const uint name = number;
MOE_DEVICE_FORMATS(DECLARE)

#include "fields.glsl"
#include "small_blocks.glsl"
#include "large_blocks.glsl"

// The workgroup's own.
Address weights;
Address bias;
uint first_token;
uint tokens;

// Returns false if the workgroup has nothing to do.
bool find_work(uint most_tokens) {
  const uint count = Words(product.count).at[0];
  if (is_given(product.tiles)) {
    if (gl_WorkGroupID.y >= count) return false;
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
  tokens = min(most_tokens, count - first_token);
  return first_token < count;
}

void turn_to(uint row) {
  group = Words(plus(weights, row / 32 * product.group_bytes));
  lane = row % 32;
}

// Where a token's inputs start, in quads. One past the last reads the last.
uint input_of(uint token) {
  uint row = first_token + min(token, tokens - 1);
  if (is_given(product.gather)) row = Words(product.gather).at[row];
  return (row * product.input_stride + gl_WorkGroupID.z * product.input_step) / 4;
}

vec4 read_input(uint start, uint quad) {
  const vec4 values = Quads(product.inputs).at[start + quad];
  if (!RAGGED) return values;
  return mix(vec4(0), values, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(product.columns)));
}

void write_output(uint token, uint row, float sum) {
  if (is_given(bias)) sum += Floats(bias).at[row];
  const uint start = (first_token + token) * product.output_stride;
  Floats(product.outputs).at[start + gl_WorkGroupID.z * product.output_step + row] = sum;
}

void decode(uint index) {
  const uint block = index / 8;
  const uint part = index % 8;
  if (FORMAT == F32) decode_f32(index);
  if (FORMAT == F16) decode_f16(index);
  if (FORMAT == BF16) decode_bf16(index);
  if (FORMAT == FP8) decode_fp8(index);
  if (FORMAT == INT8) decode_bytes(4 + 32 * index, f32(0));
  if (FORMAT == MXFP4) decode_mxfp4(index);
  if (FORMAT == IQ4_NL) decode_iq4(18 * index + 2, f16(18 * index));
  if (FORMAT == Q2_0) decode_q2_0(index);
  if (FORMAT == Q4_0 || FORMAT == Q4_1) decode_nibbles(index, 4, FORMAT == Q4_1);
  if (FORMAT == Q5_0 || FORMAT == Q5_1) decode_nibbles(index, 5, FORMAT == Q5_1);
  if (FORMAT == Q8_0) decode_bytes(34 * index + 2, f16(34 * index));
  if (FORMAT == Q2_K) decode_q2_k(84 * block, part);
  if (FORMAT == Q3_K) decode_q3_k(110 * block, part);
  if (FORMAT == Q4_K) decode_packed(144 * block, part, false);
  if (FORMAT == Q5_K) decode_packed(176 * block, part, true);
  if (FORMAT == Q6_K) decode_q6_k(210 * block, part);
  if (FORMAT == Q8_K) decode_bytes(292 * block + 4 + 32 * part, f32(292 * block));
  if (FORMAT == IQ4_XS) decode_iq4_xs(136 * block, part);
  if (FORMAT == IQ2_XXS) decode_iq2_xxs(66 * block, part);
  if (FORMAT == IQ2_XS) decode_iq2_xs(74 * block, part);
  if (FORMAT == IQ2_S) decode_iq2_s(82 * block, part);
  if (FORMAT == IQ3_XXS) decode_iq3_xxs(98 * block, part);
  if (FORMAT == IQ3_S) decode_iq3_s(110 * block, part);
}
