#version 460
// As product_many.comp, in integers: a tile has four runs of 64 rows and of 32 tokens.
#extension GL_EXT_integer_dot_product : require
#define INTEGER_DOTS
#include "common.glsl"
#include "product.glsl"

const uint kThreads = 2 * kTileRows;
const uint kRuns = kThreads / kTileTokens;
const uint kRowsApart = kTileRows / 4;
layout(local_size_x = kThreads) in;

shared Run weight_tile[kRuns][kTileRows];
shared Run input_tile[kRuns][kTileTokens];

void main() {
  if (!find_work(kTileTokens)) return;
  const uint first_row = gl_WorkGroupID.x * kTileRows;
  const uint rows = 32 * product.groups;
  const uint runs = product.columns / 32;
  turn_to(min(first_row + THREAD % kTileRows, rows - 1));

  const uint start = input_of(THREAD / kRuns);
  const uint own_row = THREAD % kRowsApart;
  const uint own_token = THREAD / kRowsApart * 4;
  mat4 sums = mat4(0);  // [token][row]

  for (uint first = 0; first < runs; first += kRuns) {
    const uint count = min(kRuns, runs - first);
    for (uint index = THREAD / kTileRows; index < count; index += 2) {
      weight_tile[index][THREAD % kTileRows] = decoded(first + index);
    }
    if (THREAD % kRuns < count) {
      input_tile[THREAD % kRuns][THREAD / kRuns] = read_block(start, first + THREAD % kRuns);
    }
    barrier();

    for (uint index = 0; index < count && own_token < tokens; ++index) {
      Run own[4];
      UNROLLED(r, 4) own[r] = weight_tile[index][own_row + r * kRowsApart];
      UNROLLED(t, 4) {
        const Run block = input_tile[index][own_token + t];
        UNROLLED(r, 4) sums[t][r] += times(own[r], block);
      }
    }
    barrier();
  }

  UNROLLED(t, 4) UNROLLED(r, 4) {
    const uint row = first_row + own_row + r * kRowsApart;
    if (own_token + t < tokens && row < rows) write_output(own_token + t, row, sums[t][r]);
  }
}
