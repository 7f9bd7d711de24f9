#version 460
// The gated delta rule, or Mamba-2's scan, on a strip of 32 columns of the state, which stays in
// registers through all tokens. Eight threads share each column's rows.
//
// Both make S = decay * S + key x change, and read query . S. That is decay * (query . S) +
// (query . key) * change of the old S, so all sums of a token are exchanged at one barrier.
#include "common.glsl"

const uint kSlices = kWideGroup / 32;
layout(local_size_x = kWideGroup) in;
layout(push_constant) uniform Arguments { RecurArguments recurrence; };
layout(constant_id = 0) const uint KEY_SIZE = 32;
layout(constant_id = 1) const bool DELTA = true;
const uint OWN = (KEY_SIZE + kSlices - 1) / kSlices;

// Even and odd tokens take turns, so that a token's sums may be read while the next are written.
shared vec2 readings[2][kWideGroup];  // query . S and key . S
shared vec3 products[2][kSlices];     // query . key, query . query and key . key

#define EACH_OWN UNROLLED(i, OWN) if (KEY_SIZE % kSlices == 0 || slice + i * kSlices < KEY_SIZE)

void main() {
  const uint slice = THREAD / 32;
  const uint column = gl_WorkGroupID.x * 32 + THREAD % 32;
  const uint head = column / recurrence.head_size;
  const uint key_head = recurrence.heads_cycle != 0
                            ? head % recurrence.key_heads
                            : gl_WorkGroupID.x * recurrence.key_heads / gl_NumWorkGroups.x;
  const uint first_place = gl_WorkGroupID.x * 32 * KEY_SIZE + THREAD;
  float state[OWN];
  UNROLLED(i, OWN) state[i] = 0;
  if (is_given(recurrence.from)) {
    EACH_OWN state[i] = Floats(recurrence.from).at[first_place + i * kWideGroup];
  }

  for (uint row = 0; row < recurrence.rows; ++row) {
    Floats inputs = Floats(plus(recurrence.inputs, 4 * row * recurrence.input_stride));
    float keys[OWN];
    vec2 reading = vec2(0);
    vec3 product = vec3(0);
    UNROLLED(i, OWN) keys[i] = 0;
    EACH_OWN {
      const uint place = key_head * KEY_SIZE + slice + i * kSlices;
      const float query = inputs.at[recurrence.query_column + place];
      keys[i] = inputs.at[recurrence.key_column + place];
      reading += vec2(query, keys[i]) * state[i];
      product += vec3(query * keys[i], query * query, keys[i] * keys[i]);
    }
    readings[row % 2][THREAD] = reading;
    if (THREAD % 32 == 0) products[row % 2][slice] = product;
    barrier();
    reading = vec2(0);
    product = vec3(0);
    UNROLLED(other, kSlices) {
      reading += readings[row % 2][32 * other + THREAD % 32];
      product += products[row % 2][other];
    }

    const uint own = row * recurrence.step_stride + head;
    float step = softplus(Floats(recurrence.steps).at[own] + Floats(recurrence.step_bias).at[head]);
    // NaN passes both comparisons by.
    if (step < recurrence.least_step) step = recurrence.least_step;
    if (step > recurrence.most_step) step = recurrence.most_step;
    const float decay = exp(Floats(recurrence.rates).at[head] * step);
    const float value = inputs.at[recurrence.value_column + column];
    float change = value * step;
    float query_scale = 1;
    if (DELTA) {  // whose queries and keys count as having a length of one
      const vec2 scales = inversesqrt(product.yz + 1e-6);
      const float strength = sigmoid(Floats(recurrence.strengths).at[own]);
      change = (value - decay * reading.y * scales.y) * strength * scales.y;
      query_scale = scales.x * inversesqrt(float(KEY_SIZE));
    }
    UNROLLED(i, OWN) state[i] = decay * state[i] + keys[i] * change;
    float result = (decay * reading.x + product.x * change) * query_scale;
    if (!DELTA) result += Floats(recurrence.skip).at[head] * value;
    if (slice == 0) Floats(recurrence.outputs).at[row * recurrence.output_stride + column] = result;
  }
  EACH_OWN Floats(recurrence.to).at[first_place + i * kWideGroup] = state[i];
}
