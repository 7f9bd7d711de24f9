#version 460
// Readies one head of queries or keys in place: its norm, its rope and its scale. A key then goes
// into the cache, with its value. Heads lie along x and rows along y.
#include "common.glsl"
#include "cache.glsl"

layout(local_size_x = 64) in;
layout(push_constant) uniform Arguments { RotateArguments rope; };
layout(buffer_reference, buffer_reference_align = 16) buffer Cells { Cell at[]; };

#include "sum.glsl"

const uint kTriedScales = 16;
const uint kNanScale = 0xFF80;

shared float head[32 * BLOCKS];
shared float ready[32 * BLOCKS];
shared uint trials[BLOCKS * kTriedScales];
shared uint chosen_scales[BLOCKS];

uint first;  // of this head, in its rows
Cell cell;

// With a width of 0, there is no norm.
void load(Address source, Address weight, uint norm_width, float epsilon) {
  float squares = 0;
  barrier();
  EACH(i, 32 * BLOCKS) {
    head[i] = i < SIZE ? Floats(source).at[first + i] : 0;
    squares += i < norm_width ? head[i] * head[i] : 0;
  }
  if (norm_width > 0) {
    const float scale = rms_scale(squares, norm_width, epsilon);
    EACH(i, norm_width) head[i] = head[i] * scale * (is_given(weight) ? Floats(weight).at[i] : 1);
  }
  barrier();
}

float rotated(uint i) {
  const uint offset = i - rope.start;
  if (offset >= 2 * rope.pairs) return head[i];
  const bool adjacent = rope.adjacent != 0;
  const uint pair = adjacent ? offset / 2 : offset % rope.pairs;
  const uint apart = adjacent ? 1 : rope.pairs;
  const bool second = adjacent ? offset % 2 == 1 : offset >= rope.pairs;
  const uint place = gl_WorkGroupID.y * rope.angle_stride + pair;
  const float sine = Floats(rope.angles).at[place + rope.pairs];
  return head[i] * Floats(rope.angles).at[place] +
         (second ? head[i - apart] : -head[i + apart]) * sine;
}

// Moves `ready` to `head`, as the cache wants it. A last block that is not whole is not turned.
void turn(uint count) {
  barrier();
  EACH(i, count) {
    float value = ready[i];
    if (KV == kKvQ8 && i < count / 32 * 32) {
      value = 0;
      UNROLLED(other, 32) value += hadamard(i, other) * ready[i / 32 * 32 + other];
    }
    head[i] = value;
  }
  barrier();
}

uint nearest_even(uint word, uint dropped) {
  return (word + (1U << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped;
}

// packHalf2x16 may round either way, and the host's copy must get the same bits.
uint narrow(float value) {
  const uint word = floatBitsToUint(value);
  const uint size = word & 0x7FFFFFFF;
  if (size > 0x7F800000) return 0x7FFF;
  if (KV == kKvBfloat16) return nearest_even(word, 16);
  if (size >= 0x477FF000) return 0x7E00;  // not infinity, as kernels/cache_types.h explains
  const uint rounded = size < 0x38800000 ? uint(roundEven(abs(value) * 16777216))
                                         : nearest_even(size - 0x38000000, 13);
  return word >> 16 & 0x8000 | rounded;
}

void write_float(uint place, float value) {
  if (KV == kKvFloat32) {
    Floats(cell.page).at[place] = value;
  } else {
    Halves(cell.page).at[place] = uint16_t(narrow(value));
  }
}

// For each span of `head`, the best of the smallest scales that fit, as kernels/q8_codes.h has it.
void choose_scales(uint span, uint count) {
  const uint spans = (count + span - 1) / span;
  EACH(trial, spans * kTriedScales) {
    const uint start = trial / kTriedScales * span;
    const uint end = min(start + span, count);
    uint largest = (127 - 40) << 23;
    for (uint i = start; i < end; ++i) largest = max(largest, floatBitsToUint(abs(head[i])));
    const uint least = (floatBitsToUint(uintBitsToFloat(largest) / 127.25) >> 15) + 1;
    const float scale = scale_of(least + trial % kTriedScales);
    float squares = 0;
    for (uint i = start; i < end; ++i) {
      const float error = roundEven(head[i] / scale) - head[i] / scale;
      squares += error * error;
    }
    const float step = scale / scale_of(least);
    trials[trial] = floatBitsToUint(squares * step * step) & -kTriedScales | trial % kTriedScales;
    if (trial % kTriedScales == 0) {
      chosen_scales[start / span] = largest < 0x7F800000 ? least : kNanScale;
    }
  }
  barrier();
  EACH(index, spans) {
    uint best = 0xFFFFFFFF;
    UNROLLED(i, kTriedScales) best = min(best, trials[index * kTriedScales + i]);
    if (chosen_scales[index] != kNanScale) chosen_scales[index] += best % kTriedScales;
  }
  barrier();
}

int code_of(uint i, uint span) { return int(roundEven(head[i] / scale_of(chosen_scales[span]))); }

void store_key() {
  if (KV != kKvQ8) {
    EACH(i, SIZE) write_float(key_place(cell.slot, i), head[i]);
    return;
  }
  choose_scales(32, SIZE);
  Halves halves = Halves(cell.page);
  EACH(block, BLOCKS) halves.at[scale_place(cell.slot, block)] = uint16_t(chosen_scales[block]);
  EACH(quad, SIZE / 4) {
    ivec4 codes;
    UNROLLED(i, 4) codes[i] = code_of(4 * quad + i, quad / 8);
    const uint word = packed_bytes(codes) ^ kKeyBias;
    if (ROWS) {
      halves.at[row_code_place(cell.slot, 4 * quad)] = uint16_t(word & 0xFFFF);
      halves.at[row_code_place(cell.slot, 4 * quad + 2)] = uint16_t(word >> 16);
    } else {
      Words(cell.page).at[key_word(cell.slot, quad)] = word;
    }
  }
}

void store_value() {
  if (KV != kKvQ8) {
    EACH(i, SIZE) write_float(value_place(cell.slot, i), head[i]);
    return;
  }
  choose_scales(32 * BLOCKS, 32 * BLOCKS);
  if (THREAD == 0) Halves(cell.page).at[scale_place(cell.slot, BLOCKS)] = uint16_t(chosen_scales[0]);
  // Other workgroups write the other bytes of each word.
  const uint shift = cell.slot % 4 * 8;
  EACH(i, 32 * BLOCKS) {
    atomicAnd(Words(cell.page).at[value_word(cell.slot, i)], ~(0xFFU << shift));
    atomicOr(Words(cell.page).at[value_word(cell.slot, i)], uint(code_of(i, 0) & 0xFF) << shift);
  }
}

void main() {
  first = gl_WorkGroupID.y * rope.stride + gl_WorkGroupID.x * rope.head_stride;
  const bool is_key = is_given(rope.cells);
  cell = Cells(or_else(rope.cells, rope.heads)).at[gl_WorkGroupID.y];
  const bool is_kept = is_key && is_given(cell.page);
  cell.page = plus(cell.page, gl_WorkGroupID.x * rope.head_bytes);

  // The value comes first, since it may be made from the raw key.
  if (is_key && !ROWS) {
    load(rope.raw_values, Address(0), rope.value_epsilon < 0 ? 0 : SIZE, rope.value_epsilon);
    EACH(i, 32 * BLOCKS) ready[i] = head[i];
    EACH(i, SIZE) Floats(rope.values).at[first + i] = head[i];
    turn(32 * BLOCKS);
    if (is_kept) store_value();
  }

  load(rope.heads, rope.norm, rope.norm_width, rope.epsilon);
  EACH(i, SIZE) ready[i] = rotated(i) * rope.scale;
  turn(SIZE);
  // The host makes its own copy of a key.
  EACH(i, SIZE) Floats(rope.heads).at[first + i] = is_key ? ready[i] : head[i];
  if (is_kept) store_key();
}
