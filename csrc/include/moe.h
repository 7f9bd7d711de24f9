/* The boundary between the Python package and the native core. Private: it may change with any
 * commit. build_ffi.py reads this file, so it holds only declarations that cffi can parse.
 *
 * No call blocks on the engine, throws, aborts or calls back. A call that takes a ticket reports
 * later through moe_engine_poll, and its last event is MOE_EVENT_DONE. Handles may be released in
 * any order and from any thread. Descriptions are copied and checked again. */
#ifndef MOE_H
#define MOE_H

#include <stdint.h>

#include "moe_blocks.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_MAX_TOP_LOGPROBS 32

typedef struct moe_engine moe_engine;
typedef struct moe_model moe_model;
typedef struct moe_sequence moe_sequence;
typedef struct moe_step moe_step;

typedef enum {
  MOE_OK,
  MOE_BAD_ARGUMENT,
  MOE_BAD_FILE,
  MOE_UNSUPPORTED,
  MOE_OUT_OF_MEMORY,
  MOE_NOT_FINITE,
  MOE_BACKEND_FAILED
} moe_status;

typedef struct {
  char text[1024];
} moe_message;

/* Engine: the threads, the memory budget and the queue of events. */

typedef struct {
  int32_t threads;
  const char* isa;
  uint64_t memory_bytes;
  int64_t wake_socket; /* gets a byte when events arrive; must outlive the engine's handle */
} moe_engine_options;

typedef enum {
  MOE_EVENT_PROGRESS,  /* a load has read `count` bytes, or a warming holds that many keys */
  MOE_EVENT_EVALUATED, /* the sequence of `entry` holds `count` tokens; `token` follows, or is -1 */
  MOE_EVENT_FAILED,    /* `entry`, a load or a warming ended with `status` and `message` */
  MOE_EVENT_DONE
} moe_event_kind;

typedef struct {
  int32_t token;
  float logprob;
} moe_choice;

typedef struct {
  uint64_t ticket;
  moe_event_kind kind;
  moe_status status;
  int32_t entry;
  int32_t top_count;
  uint64_t count;
  moe_choice chosen;
  moe_choice top[MOE_MAX_TOP_LOGPROBS];
  moe_message message;
} moe_event;

/* The instruction sets that this build and this CPU share, fastest first; NULL past the last. */
const char* moe_isa_name(int32_t index);

moe_status moe_engine_create(const moe_engine_options* options, moe_engine** engine,
                             moe_message* error);
/* Returns 0 when no event is waiting. */
int32_t moe_engine_poll(moe_engine* engine, moe_event* event);
/* Reports once everything released before this call has been freed. */
moe_status moe_engine_flush(moe_engine* engine, uint64_t ticket, moe_message* error);
/* What caches have borrowed counts as free. */
uint64_t moe_engine_free_bytes(const moe_engine* engine);
/* Joins the threads, which takes one layer's time at most. */
void moe_engine_release(moe_engine* engine);

/* Model: create, add the layers in order, measure, load. Only loading takes memory. */

typedef struct {
  const char* const* files;
  int32_t file_count;
  const char* kv_dtype;
  moe_network network;
} moe_model_options;

typedef struct {
  uint64_t dense_bytes;
  uint64_t expert_bytes; /* if all are read at load */
  uint64_t dense_file_bytes;
  uint64_t expert_file_bytes;
  uint64_t least_cache_bytes;   /* holds the largest Expert */
  uint64_t full_cache_bytes;    /* holds them all */
  uint64_t cache_scratch_bytes; /* the tables and read buffers of any cache */
  uint64_t page_bytes;          /* what a sequence needs for each `page_tokens` of its length */
  uint64_t sequence_bytes;      /* and besides, whatever its length */
  uint64_t step_page_bytes;     /* and for each `page_tokens` of a step, while that runs */
  int32_t page_tokens;
  int32_t expert_count;
} moe_footprint;

typedef enum { MOE_IO_AUTO, MOE_IO_DIRECT, MOE_IO_BUFFERED, MOE_IO_MMAP } moe_io;
typedef enum { MOE_CACHE_FREQUENCY, MOE_CACHE_ARC } moe_cache_policy;

typedef struct {
  uint64_t host_bytes; /* charged to the budget for what the caller keeps beside the model */
  int32_t step_tokens; /* the most tokens that one step may hold */
  moe_io io;
  /* With 0, every Expert is read at load. Otherwise a cache has this much for itself, and borrows
   * up to `most_cache_bytes` while nothing else in the budget needs it. */
  uint64_t least_cache_bytes;
  uint64_t most_cache_bytes;
  moe_cache_policy cache_policy;
  int32_t page_cache_has_room; /* the system could keep the Experts that the cache cannot */
} moe_placement;

typedef struct {
  uint64_t steps;
  uint64_t expert_hits;
  uint64_t expert_misses;
  uint64_t prefetches_used;
  uint64_t prefetches_wasted;
  uint64_t bytes_read;
  double read_wait_seconds;
  uint64_t resident_bytes;
  uint64_t cached_expert_bytes;
  uint64_t state_bytes;
} moe_statistics;

moe_status moe_model_create(moe_engine* engine, const moe_model_options* options, moe_model** model,
                            moe_message* error);
moe_status moe_model_add_layer(moe_model* model, const moe_layer* layer, moe_message* error);
moe_status moe_model_measure(moe_model* model, moe_footprint* footprint, moe_message* error);
moe_status moe_model_measure_scratch(moe_model* model, int32_t step_tokens, uint64_t* bytes,
                                     moe_message* error);
moe_status moe_model_load(moe_model* model, const moe_placement* placement, uint64_t ticket,
                          moe_message* error);

/* These report nothing until the model is loaded. An Expert's key is its number through all
 * mixtures, in order. */

moe_io moe_model_io(const moe_model* model);
void moe_model_statistics(const moe_model* model, moe_statistics* statistics);
/* Gives, for each key, how many tokens have gone to that Expert. */
void moe_model_expert_tokens(const moe_model* model, uint64_t* tokens, int32_t key_count);
/* Reads Experts into the cache, in order, until only those of this `request` (not 0) or a higher
 * one could make room. One call at a time for each model. */
moe_status moe_model_warm(moe_model* model, const int32_t* keys, int32_t key_count,
                          uint32_t request, uint64_t ticket, moe_message* error);
void moe_model_release(moe_model* model);

moe_status moe_sequence_create(moe_model* model, moe_sequence** sequence, moe_message* error);
void moe_sequence_release(moe_sequence* sequence);

/* Step: a ragged batch. An entry that samples goes on by itself with the token it drew. */

typedef struct {
  int32_t token;
  float bias;
} moe_bias;

typedef struct {
  float temperature; /* 0 takes the most likely token */
  int32_t top_k;     /* 0 keeps all */
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t reply_position; /* presence and frequency count from here */
  uint64_t seed;
  int32_t token_limit;  /* ids from here up are padding */
  int32_t top_logprobs; /* -1 for no log-probabilities at all */
  const moe_bias* biases;
  int32_t bias_count;
  const int32_t* stop_tokens;
  int32_t stop_count;
} moe_sampling;

typedef struct {
  moe_sequence* sequence;
  /* The sequence is cut back to this length first. If its state can only go back further, the
   * entry just reports that length, and the step ends after this pass. */
  int32_t first_position;
  const int32_t* tokens;
  int32_t token_count;
  int32_t length_limit;         /* see moe_step_limit */
  const moe_sampling* sampling; /* or NULL */
  float* logits;                /* for the last `logit_rows` tokens; must outlive the step */
  int32_t logit_rows;
  int32_t prompt_length; /* where the reply starts, near which a checkpoint is kept */
} moe_entry;

/* Without `repeat`, the step is one pass. With it, the step ends when no entry can go on. */
moe_status moe_step_submit(moe_model* model, const moe_entry* entries, int32_t entry_count,
                           int32_t repeat, uint64_t ticket, moe_step** step, moe_message* error);
/* An entry runs only while its sequence would stay within `length_limit` tokens. Lowering the
 * limit drops its work at the next layer and commits nothing; raising it lets the entry rejoin. */
void moe_step_limit(moe_step* step, int32_t entry, int32_t length_limit);
/* Ends the step after the current pass. */
void moe_step_finish(moe_step* step);
void moe_step_release(moe_step* step);

#ifdef __cplusplus
}
#endif

#endif
