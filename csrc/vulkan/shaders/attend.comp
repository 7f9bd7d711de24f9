#version 460
// Eight queries that share a KV head, against every so many chunks of 256 positions, with a running
// softmax. Tasks lie along x, KV heads along y, and the splits that share out the chunks along z.
// A thread scores one position, and then sums one dimension of the values: both read whole rows.
#include "common.glsl"
#include "cache.glsl"

const uint kChunk = kWideGroup;
const float kUnseen = -3e38;
layout(local_size_x = kChunk) in;
layout(constant_id = 1) const uint SIZE = 32;
const uint PADDED = (SIZE + 31) / 32 * 32;
const uint PARTS = kChunk / PADDED;  // threads that share a dimension's positions

layout(push_constant) uniform Arguments { AttendArguments attention; };
layout(buffer_reference, buffer_reference_align = 4) buffer Tasks { Task at[]; };

#define Eight mat2x4  // a number for each query
#define EACH_QUERY [[unroll]] for (uint q = 0; q < kTaskQueries; ++q)
#define OF(eight, q) eight[(q) / 4][(q) % 4]

shared Eight queries[SIZE];
shared Eight board[kChunk];
shared float folded[kChunk];
shared float results[kTaskQueries];
shared uint page_starts[kChunk / 32];

Task task;
uint thread;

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

float fold(float first, float second, bool largest) {
  return largest ? max(first, second) : first + second;
}

// For each query, the largest or the sum of all threads' numbers.
Eight reduce(Eight own, bool largest) {
  board[thread] = own;
  barrier();
  const uint query = thread % kTaskQueries;
  float result = OF(board[thread / 8], query);
  [[unroll]] for (uint i = 1; i < 8; ++i) {
    result = fold(result, OF(board[thread / 8 + 32 * i], query), largest);
  }
  folded[thread] = result;
  barrier();
  if (thread < kTaskQueries) {
    for (uint i = 1; i < 32; ++i) result = fold(result, folded[thread + 8 * i], largest);
    results[thread] = result;
  }
  barrier();
  EACH_QUERY OF(own, q) = results[q];
  return own;
}

void read_queries() {
  if (thread >= SIZE) return;
  Eight own;
  EACH_QUERY {
    const uint start = (task.first_row + token_of(q)) * attention.query_stride;
    OF(own, q) = Floats(attention.queries).at[start + head_of(q) * attention.head_stride + thread];
  }
  queries[thread] = own;
}

void write_partials(Eight outputs, Eight largest, Eight sums) {
  board[thread] = outputs;
  barrier();
  if (thread >= SIZE) return;
  for (uint part = 1; part < PARTS; ++part) outputs += board[part * PADDED + thread];
  EACH_QUERY if (q < task.queries) {
    const uint head = (task.first_row + token_of(q)) * attention.heads + head_of(q);
    const uint start = (head * gl_NumWorkGroups.z + gl_WorkGroupID.z) * (SIZE + 2);
    Floats(attention.partials).at[start + thread] = OF(outputs, q);
    if (thread == 0) {
      Floats(attention.partials).at[start + SIZE] = OF(largest, q);
      Floats(attention.partials).at[start + SIZE + 1] = OF(sums, q);
    }
  }
}

void main() {
  if (gl_WorkGroupID.x >= Words(attention.count).at[0]) return;
  task = Tasks(attention.tasks).at[gl_WorkGroupID.x];
  thread = gl_LocalInvocationID.x;
  read_queries();

  // Positions outside these may hold anything, and their pages may be missing.
  const uint first = first_of(0);
  const uint end = end_of(kTaskQueries - 1);
  Eight largest = Eight(vec4(kUnseen), vec4(kUnseen));
  Eight sums = Eight(0);
  Eight outputs = Eight(0);
  for (uint start = (first / kChunk + gl_WorkGroupID.z) * kChunk; start < end;
       start += gl_NumWorkGroups.z * kChunk) {
    const uint page = start / 32 + thread;
    if (thread < kChunk / 32 && page >= first / 32 && 32 * page < end) {
      page_starts[thread] = Words(attention.table).at[task.pages + page] * attention.page_elements +
                            gl_WorkGroupID.y * attention.head_elements;
    }
    barrier();

    const uint position = start + thread;
    Eight scores = Eight(0);
    if (position >= first && position < end) {
      const uint keys = page_starts[thread / 32];
      for (uint i = 0; i < SIZE; ++i) {
        scores += queries[i] * read_cache(attention.cache, keys + key_place(position, i));
      }
    }
    EACH_QUERY if (position < first_of(q) || position >= end_of(q)) OF(scores, q) = kUnseen;

    const Eight chunk_largest = reduce(scores, true);
    EACH_QUERY {
      const float before = OF(largest, q);
      const float now = max(before, OF(chunk_largest, q));
      const float weight = OF(scores, q) == kUnseen ? 0 : exp(OF(scores, q) - now);
      const float kept = exp(max(before - now, -200));
      OF(largest, q) = now;
      OF(scores, q) = weight;
      OF(sums, q) = OF(sums, q) * kept + weight;
      OF(outputs, q) *= kept;
    }
    board[thread] = scores;
    barrier();

    const uint dimension = thread % PADDED;
    if (dimension < SIZE && thread / PADDED < PARTS) {
      const uint last = min(end - start, kChunk);
      for (uint i = max(first, start) - start + thread / PADDED; i < last; i += PARTS) {
        const uint place = page_starts[i / 32] + value_place(i, dimension, SIZE);
        const float value = read_cache(attention.cache, place);
        if (isnan(value) || isinf(value)) {  // a draft's must not reach the tokens before it
          EACH_QUERY if (start + i < end_of(q)) OF(outputs, q) += value;
        } else {
          outputs += board[i] * value;
        }
      }
    }
    barrier();
  }
  write_partials(outputs, largest, reduce(sums, false));
}
