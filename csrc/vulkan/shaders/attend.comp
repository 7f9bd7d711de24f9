#version 460
// Eight queries that share a KV head, against every so many chunks of positions, with a running
// softmax. Tasks lie along x, KV heads along y, and the splits that share out the chunks along z.
// A thread scores one position, and then sums some dimensions of the values. Each key and value is
// read once for all eight.
#include "common.glsl"
#include "cache.glsl"

const uint kChunk = kChunkPositions;
const float kUnseen = -3e38;
layout(local_size_x = kChunk) in;

const uint QUADS = (SIZE + 3) / 4;
const uint PADDED = (VALUE_SIZE + 31) / 32 * 32;
const uint KEPT = KV == kKvQ8 ? PADDED : VALUE_SIZE;  // the dimensions that the cache has
const uint LANES = PADDED < kChunk ? PADDED : kChunk;
const uint PARTS = kChunk / LANES;                    // threads that share a dimension's positions
const uint PASSES = (PADDED + kChunk - 1) / kChunk;   // dimensions of a thread

layout(push_constant) uniform Arguments { AttendArguments attention; };
layout(buffer_reference, buffer_reference_align = 16) buffer Tasks { Task at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Table { Words at[]; };

#define Eight mat2x4  // a number for each query
#define EACH_QUERY UNROLLED(q, kTaskQueries)
#define OF(eight, q) eight[(q) / 4][(q) % 4]

shared Eight queries[4 * QUADS];
shared Eight board[kChunk];
shared float folded[kChunk];
shared float results[kTaskQueries];

Task task;
Eight outputs[PASSES];

// These read the workgroup's KV head of a page.
uint read_word(Words page, uint place) {
  return page.at[gl_WorkGroupID.y * attention.head_bytes / 4 + place];
}

uint read_half(Words page, uint place) {
  return uint(Halves(page).at[gl_WorkGroupID.y * attention.head_bytes / 2 + place]);
}

float read_float(Words page, uint place) {
  if (KV == kKvFloat32) return uintBitsToFloat(read_word(page, place));
  const uint stored = read_half(page, place);
  return KV == kKvFloat16 ? unpackHalf2x16(stored).x : uintBitsToFloat(stored << 16);
}

Words page_of(uint position) {
  return Table(attention.table).at[task.first_entry + position / 32 - task.first_page];
}

// Four dimensions of one slot.
vec4 read_key(Words page, uint slot, uint quad) {
  if (KV == kKvQ8) {
    const uint place = row_code_place(slot, 4 * quad);
    const uint word = ROWS ? read_half(page, place) | read_half(page, place + 1) << 16
                           : read_word(page, key_word(slot, quad));
    return signed_bytes(word ^ kKeyBias) * scale_of(read_half(page, scale_place(slot, quad / 8)));
  }
  vec4 key = vec4(0);
  UNROLLED(i, 4) if (SIZE % 4 == 0 || 4 * quad + i < SIZE) {
    key[i] = read_float(page, key_place(slot, 4 * quad + i));
  }
  return key;
}

// One dimension of four slots.
vec4 read_values(Words page, uint slot, uint dimension) {
  vec4 values;
  if (KV != kKvQ8) {
    UNROLLED(i, 4) values[i] = read_float(page, value_place(slot + i, dimension));
    return values;
  }
  if (ROWS) {
    UNROLLED(i, 4) {
      values[i] = (read_half(page, row_code_place(slot + i, dimension)) >> dimension % 2 * 8 & 0xFF);
    }
    values -= 128;
  } else {
    values = signed_bytes(read_word(page, value_word(slot, dimension)));
  }
  UNROLLED(i, 4) {
    values[i] *= scale_of(read_half(page, scale_place(slot + i, ROWS ? dimension / 32 : BLOCKS)));
  }
  return values;
}

uint token_of(uint q) {
  return (task.first_query + min(q, task.queries - 1)) / attention.group_size;
}
uint head_of(uint q) {
  const uint member = (task.first_query + min(q, task.queries - 1)) % attention.group_size;
  return gl_WorkGroupID.y * attention.group_size + member;
}
uint end_of(uint q) { return task.first_position + token_of(q) + 1; }
uint first_of(uint q) {
  return attention.window == 0 ? 0 : end_of(q) - min(end_of(q), attention.window);
}
bool sees(uint q, uint position) { return position >= first_of(q) && position < end_of(q); }

float fold(float first, float second, bool largest) {
  return largest ? max(first, second) : first + second;
}

// For each query, the largest or the sum of all threads' numbers.
Eight reduce(Eight own, bool largest) {
  board[THREAD] = own;
  barrier();
  const uint query = THREAD % kTaskQueries;
  float result = OF(board[THREAD / 8], query);
  UNROLLED(i, 7) result = fold(result, OF(board[THREAD / 8 + 32 * (i + 1)], query), largest);
  folded[THREAD] = result;
  barrier();
  if (THREAD < kTaskQueries) {
    for (uint i = 1; i < 32; ++i) result = fold(result, folded[THREAD + 8 * i], largest);
    results[THREAD] = result;
  }
  barrier();
  EACH_QUERY OF(own, q) = results[q];
  return own;
}

void read_queries() {
  EACH(i, 4 * QUADS) {
    Eight own = Eight(0);
    EACH_QUERY if (i < SIZE) {
      const uint start = (task.first_row + token_of(q)) * attention.query_stride;
      OF(own, q) = Floats(attention.queries).at[start + head_of(q) * attention.head_stride + i];
    }
    queries[i] = own;
  }
}

// Adds the values from `from` to `to` of the chunk at `start`, by the weights on the board.
void add_values(uint start, uint from, uint to) {
  if (THREAD / LANES >= PARTS) return;
  for (uint at = from / 4 * 4 + THREAD / LANES * 4; at < to; at += 4 * PARTS) {
    Words page = page_of(start + at);
    UNROLLED(pass, PASSES) {
      const uint dimension = pass * kChunk + THREAD % LANES;
      vec4 values = dimension < KEPT ? read_values(page, at % 32, dimension) : vec4(0);
      // A weight of zero would not hide these, and they may be a draft's, or stale.
      if (!is_finite(dot(values, vec4(0.25)))) {
        for (uint i = 0; i < 4; ++i) {
          if (is_finite(values[i])) continue;
          EACH_QUERY if (sees(q, start + at + i)) OF(outputs[pass], q) += values[i];
          values[i] = 0;
        }
      }
      UNROLLED(i, 4) outputs[pass] += board[at + i] * values[i];
    }
  }
}

// The first LANES threads get the sums of all, turned back from the cache's form.
Eight gathered(Eight own) {
  barrier();
  board[THREAD] = own;
  barrier();
  for (uint part = 1; part < PARTS && THREAD < LANES; ++part) own += board[part * LANES + THREAD];
  if (KV != kKvQ8) return own;
  barrier();
  board[THREAD] = own;
  barrier();
  own = Eight(0);
  for (uint other = 0; other < 32; ++other) {
    own += board[THREAD / 32 * 32 + other] * hadamard(THREAD, other);
  }
  return own;
}

Floats partial_of(uint q) {
  const uint head = (task.first_row + token_of(q)) * attention.heads + head_of(q);
  const uint number = head * gl_NumWorkGroups.z + gl_WorkGroupID.z;
  return Floats(plus(attention.partials, 4 * number * (VALUE_SIZE + 2)));
}

// `kept` is how much of the earlier pages' outputs is left.
void write_partials(Eight largest, Eight sums, Eight kept) {
  UNROLLED(pass, PASSES) {
    const Eight own = gathered(outputs[pass]);
    const uint dimension = pass * kChunk + THREAD;
    EACH_QUERY if (q < task.queries && dimension < VALUE_SIZE) {
      const float before = task.resumes != 0 ? partial_of(q).at[dimension] * OF(kept, q) : 0;
      partial_of(q).at[dimension] = before + OF(own, q);
    }
  }
  EACH_QUERY if (q < task.queries && THREAD == 0) {
    const float before = task.resumes != 0 ? partial_of(q).at[VALUE_SIZE + 1] * OF(kept, q) : 0;
    partial_of(q).at[VALUE_SIZE] = OF(largest, q);
    partial_of(q).at[VALUE_SIZE + 1] = before + OF(sums, q);
  }
}

float fading(float before, float now) { return exp(max(before - now, -200)); }

void main() {
  task = Tasks(attention.tasks).at[gl_WorkGroupID.x];
  // Positions outside these may hold anything, and their pages may be missing.
  const uint first = max(first_of(0), 32 * task.first_page);
  const uint end = min(end_of(kTaskQueries - 1), 32 * task.end_page);
  const uint first_start = first / 32 * 32 + gl_WorkGroupID.z * kChunk;
  if (first_start >= end && task.resumes != 0) return;
  read_queries();
  barrier();

  Eight resumed;
  EACH_QUERY OF(resumed, q) = task.resumes != 0 ? partial_of(q).at[VALUE_SIZE] : kUnseen;
  Eight largest = resumed;
  Eight sums = Eight(0);
  UNROLLED(pass, PASSES) outputs[pass] = Eight(0);
  for (uint start = first_start; start < end; start += gl_NumWorkGroups.z * kChunk) {
    const uint position = start + THREAD;
    Eight scores = Eight(0);
    if (position >= first && position < end) {
      Words page = page_of(position);
      for (uint quad = 0; quad < QUADS; ++quad) {
        const vec4 key = read_key(page, THREAD % 32, quad);
        UNROLLED(i, 4) scores += queries[4 * quad + i] * key[i];
      }
    }
    EACH_QUERY if (position >= end || !sees(q, position)) OF(scores, q) = kUnseen;

    const Eight chunk_largest = reduce(scores, true);
    EACH_QUERY {
      const float now = max(OF(largest, q), OF(chunk_largest, q));
      const float kept = fading(OF(largest, q), now);
      OF(largest, q) = now;
      OF(scores, q) = OF(scores, q) == kUnseen ? 0 : exp(OF(scores, q) - now);
      OF(sums, q) = OF(sums, q) * kept + OF(scores, q);
      UNROLLED(pass, PASSES) OF(outputs[pass], q) *= kept;
    }
    board[THREAD] = scores;
    barrier();
    add_values(start, max(first, start) - start, min(end - start, kChunk));
    barrier();
  }
  EACH_QUERY OF(resumed, q) = fading(OF(resumed, q), OF(largest, q));
  write_partials(largest, reduce(sums, false), resumed);
}
