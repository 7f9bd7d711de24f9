// A product for a few tokens, which waits for memory. A workgroup takes 32 rows, and eight threads
// share the runs of each, so that it reads its weights once, in order and 128 bytes at a time.
#include "common.glsl"
#include "product.glsl"

const uint kSlices = kWideGroup / 32;
layout(local_size_x = kWideGroup) in;
layout(constant_id = 2) const uint TOKENS = 1;

shared float parts[TOKENS][kWideGroup];

void main() {
  if (!find_work(TOKENS)) return;
  const uint slice = THREAD / 32;
  const uint row = gl_WorkGroupID.x * 32 + THREAD % 32;
  turn_to(row);

  uint starts[TOKENS];
  vec4 sums[TOKENS];
  UNROLLED(token, TOKENS) {
    starts[token] = input_of(token);
    sums[token] = vec4(0);
  }
  for (uint index = slice; 32 * index < product.columns; index += kSlices) {
#ifdef INTEGER_DOTS
    const Run own = decoded(index);
    UNROLLED(token, TOKENS) sums[token].x += times(own, read_block(starts[token], index));
#else
    decode(index);
    UNROLLED(token, TOKENS) {
      EACH_QUAD sums[token] += run[quad] * read_input(starts[token], 8 * index + quad);
    }
#endif
  }

  UNROLLED(token, TOKENS) parts[token][THREAD] = dot(sums[token], vec4(1));
  barrier();
  if (slice >= tokens) return;
  float sum = 0;
  UNROLLED(other, kSlices) sum += parts[slice][32 * other + lane];
  write_output(slice, row, sum);
}
