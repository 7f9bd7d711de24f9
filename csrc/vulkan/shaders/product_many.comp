#version 460
// A product for many tokens, which waits for arithmetic. A workgroup decodes 64 rows by 64 columns
// into shared memory, once for 32 tokens, and each thread keeps four rows by four tokens.
#include "common.glsl"
#include "product.glsl"

const uint kThreads = 2 * kTileRows;
const uint kQuads = 16;
const uint kRowsApart = kTileRows / 4;
layout(local_size_x = kThreads) in;

shared vec4 weight_tile[kQuads][kTileRows];
shared vec4 input_tile[kTileTokens][kQuads + 1];  // odd, so that tokens fall into other banks

void main() {
  if (!find_work(kTileTokens)) return;
  const uint first_row = gl_WorkGroupID.x * kTileRows;
  const uint rows = 32 * product.groups;
  const uint runs = (product.columns + 31) / 32;
  turn_to(min(first_row + THREAD % kTileRows, rows - 1));

  const uint own_row = THREAD % kRowsApart;
  const uint own_token = THREAD / kRowsApart * 4;
  uint starts[4];
  UNROLLED(t, 4) starts[t] = input_of(own_token + t);
  mat4 sums = mat4(0);  // [token][row]

  for (uint first = 0; first < runs; first += 2) {
    const uint side = THREAD / kTileRows;
    decode(min(first + side, runs - 1));
    EACH_QUAD weight_tile[8 * side + quad][THREAD % kTileRows] = run[quad];
    const uint quads = 8 * min(2, runs - first);
    UNROLLED(t, 4) {
      input_tile[own_token + t][own_row] = read_input(starts[t], 8 * first + own_row % quads);
    }
    barrier();

    for (uint quad = 0; quad < quads && own_token < tokens; ++quad) {
      mat4 own;
      UNROLLED(r, 4) own[r] = weight_tile[quad][own_row + r * kRowsApart];
      UNROLLED(t, 4) sums[t] += input_tile[own_token + t][quad] * own;
    }
    barrier();
  }

  UNROLLED(t, 4) {
    UNROLLED(r, 4) {
      const uint row = first_row + own_row + r * kRowsApart;
      if (own_token + t < tokens && row < rows) write_output(own_token + t, row, sums[t][r]);
    }
  }
}
