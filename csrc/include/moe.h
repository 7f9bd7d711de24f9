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
#include "moe_devices.h"

#ifdef __cplusplus
extern "C" {
#endif

#define MOE_MAX_TOP_LOGPROBS 32
#define MOE_QUICK_STEP_TOKENS 256
#define MOE_MAX_DRAFT_TOKENS 32
#define MOE_MARKS 3
#define MOE_OTHER_CHECKPOINTS 6

typedef struct moe_engine moe_engine;
typedef struct moe_model moe_model;
typedef struct moe_sequence moe_sequence;
typedef struct moe_image moe_image;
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
  MOE_EVENT_EVALUATED, /* the sequence of `entry` holds `count` tokens, and `chosen` may follow */
  MOE_EVENT_DRAFTED,   /* `chosen` is a head's draw, or a draft of `entry` that stands */
  MOE_EVENT_LEFT,      /* `entry` did not run and is out of its step; its sequence holds `count` */
  MOE_EVENT_FAILED,    /* `entry`, or the ticket's whole work, ended with `status` and `message` */
  MOE_EVENT_DONE
} moe_event_kind;

typedef struct {
  int32_t token;
  float logprob;
} moe_choice;

/* Lengths from which a sequence can go on, besides the multiples of `checkpoint_tokens`. */
typedef struct {
  int32_t all_from; /* up to its own */
  int32_t others[MOE_OTHER_CHECKPOINTS];
} moe_checkpoints;

typedef struct {
  uint64_t ticket;
  moe_event_kind kind;
  moe_status status;
  int32_t entry;
  int32_t top_count;
  uint64_t count;
  moe_checkpoints checkpoints;
  int32_t paged_length; /* the sequence has the pages for this many tokens */
  float seconds;        /* that the pass took */
  moe_choice chosen;
  moe_choice top[MOE_MAX_TOP_LOGPROBS];
  moe_message message;
} moe_event;

/* The instruction sets that this build and this CPU share, fastest first; NULL past the last. */
const char* moe_isa_name(int32_t index);
/* How many physical cores are of the faster kind; 0 if this process has only one kind. */
moe_status moe_count_performance_cores(int32_t* count, moe_message* error);

moe_status moe_engine_create(const moe_engine_options* options, moe_engine** engine,
                             moe_message* error);
/* Returns 0 when no event is waiting. */
int32_t moe_engine_poll(moe_engine* engine, moe_event* event);
/* Reports once everything released before this call has been freed. */
moe_status moe_engine_flush(moe_engine* engine, uint64_t ticket, moe_message* error);
/* What caches have borrowed counts as free. */
uint64_t moe_engine_free_bytes(const moe_engine* engine);
/* Joins the threads, which takes one layer's time, and that of reads in flight. */
void moe_engine_release(moe_engine* engine);

typedef struct {
  char name[16];
  int32_t scaled;
  double seconds; /* the result: what one token takes for a byte of such weights */
} moe_format_time;

/* These two time the machine. What they write to must outlive the ticket. The first takes `bytes`
 * of memory beyond the budget, and the second gives the seconds for a byte of scattered reads. */
moe_status moe_engine_time_formats(moe_engine* engine, uint64_t bytes, moe_format_time* formats,
                                   int32_t count, uint64_t ticket, moe_message* error);
moe_status moe_engine_time_reads(moe_engine* engine, const char* path, int32_t direct,
                                 double* seconds, uint64_t ticket, moe_message* error);

/* Devices: find them once, and open those to use before any model loads. One call at a time. */

int32_t moe_has_vulkan(void);
/* `loader` names the Vulkan loader's library. */
moe_status moe_engine_find_devices(moe_engine* engine, const char* loader, uint64_t ticket,
                                   moe_message* error);
/* Returns 0 past the last. */
int32_t moe_engine_device(const moe_engine* engine, int32_t index, moe_device_info* info);
/* A device may be opened several times. It counts as lost once a wait for it has taken `seconds`.
 */
moe_status moe_engine_open_device(moe_engine* engine, int32_t index, double seconds,
                                  uint64_t ticket, moe_message* error);
/* Times an open device. `speed` must outlive the ticket. */
moe_status moe_engine_probe_device(moe_engine* engine, int32_t device, moe_device_speed* speed,
                                   uint64_t ticket, moe_message* error);
/* Has the engine thread close the devices, once no model uses them. No finding may be under way. */
void moe_engine_close_devices(moe_engine* engine);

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
  uint64_t bare_page_bytes;     /* without its share of the checkpoints */
  uint64_t snapshot_bytes;      /* of carried state */
  int32_t window_tokens;        /* the longest window */
  int32_t page_tokens;
  int32_t checkpoint_tokens; /* 0 if a sequence can go on from any length */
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
  const moe_device_share* shares;
  int32_t share_count;
  const moe_expert_pool* pools;
  int32_t pool_count;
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
  uint64_t device_submissions;
  uint64_t device_waits;
  double device_wait_seconds;
  uint64_t device_attention_tokens;
  uint64_t device_hits;
  uint64_t device_uploads;
  uint64_t device_upload_bytes;
  uint64_t device_expert_bytes;
  moe_message device_error; /* why a device stopped being used, or empty */
} moe_statistics;

typedef struct {
  int32_t length;        /* that the sequence has now */
  int32_t shared_length; /* state up to here may be another sequence's too, or was cut back to */
  int32_t paged_length;  /* it has taken the pages for this many tokens */
  int32_t end;           /* the length that it may reach, without drafts */
  int32_t whole_length;  /* this and the rest as in moe_entry */
  int32_t draft_count;
  int32_t marks[MOE_MARKS];
} moe_growth;

typedef struct {
  uint64_t pages; /* which spare pages can cover */
  uint64_t other; /* which must come from the budget */
} moe_state_bytes;

moe_status moe_model_create(moe_engine* engine, const moe_model_options* options, moe_model** model,
                            moe_message* error);
moe_status moe_model_add_layer(moe_model* model, const moe_layer* layer, moe_message* error);
moe_status moe_model_measure(moe_model* model, moe_footprint* footprint, moe_message* error);
moe_status moe_model_measure_scratch(moe_model* model, int32_t step_tokens, uint64_t* bytes,
                                     moe_message* error);
moe_status moe_model_measure_share(moe_model* model, int32_t step_tokens,
                                   const moe_device_share* share, moe_device_needs* needs,
                                   moe_message* error);
moe_status moe_model_load(moe_model* model, const moe_placement* placement, uint64_t ticket,
                          moe_message* error);

/* These report nothing until the model is loaded. An Expert's key is its number through all
 * mixtures, in order, with the draft head's first. */

moe_io moe_model_io(const moe_model* model);
void moe_model_statistics(const moe_model* model, moe_statistics* statistics);
/* The part of `state_bytes` that sequences use. */
uint64_t moe_model_used_state_bytes(const moe_model* model);
/* The free pages in this model's slabs, which only its own sequences can take. */
uint64_t moe_model_spare_page_bytes(const moe_model* model);
/* The most that a sequence takes while it grows, so that the host can reserve it. */
void moe_model_measure_growth(const moe_model* model, const moe_growth* growth,
                              moe_state_bytes* bytes);
/* Moves pages together, and gives the emptied slabs back to the budget. */
moe_status moe_model_compact(moe_model* model, uint64_t ticket, moe_message* error);
/* Takes bytes from the budget until the model is released, for what the caller keeps beside it.
 * Only the first call that succeeds does. */
moe_status moe_model_charge(moe_model* model, uint64_t bytes, uint64_t ticket, moe_message* error);
/* Gives, for each key, how many tokens have gone to that Expert. */
void moe_model_expert_tokens(const moe_model* model, uint64_t* tokens, int32_t key_count);
/* Reads Experts into the cache, in order, until only those of this `request` (not 0) or a higher
 * one could make room. One call at a time for each model. */
moe_status moe_model_warm(moe_model* model, const int32_t* keys, int32_t key_count,
                          uint32_t request, uint64_t ticket, moe_message* error);
/* Frees the devices' slots of the first `evicted_count` keys, and uploads the Experts of the other
 * keys to free ones. One call at a time for each model. */
moe_status moe_model_admit(moe_model* model, const int32_t* keys, int32_t key_count,
                           int32_t evicted_count, uint64_t ticket, moe_message* error);
/* Gives, for each key, whether a device holds it, and for each pool, the slots that it has. */
void moe_model_device_experts(const moe_model* model, uint8_t* held, int32_t key_count,
                              int32_t* slots, int32_t pool_count);
/* Turns timestamps on or off. While they are on, shaders run one at a time. */
void moe_model_time_shaders(moe_model* model, int32_t on);
/* The totals so far. Returns 0 past the last shader. */
int32_t moe_model_shader_time(const moe_model* model, int32_t index, moe_shader_time* time);
void moe_model_release(moe_model* model);

moe_status moe_sequence_create(moe_model* model, moe_sequence** sequence, moe_message* error);
/* Makes a sequence share the state of `source`, as that is once the steps submitted so far have
 * begun, up to its last checkpoint within `length`. The ticket reports where that was. */
moe_status moe_sequence_share(moe_sequence* sequence, moe_sequence* source, int32_t length,
                              uint64_t ticket, moe_message* error);
/* Frees the state past the last checkpoint within `length`, unless a step holds the sequence. */
moe_status moe_sequence_truncate(moe_sequence* sequence, int32_t length, moe_message* error);
void moe_sequence_release(moe_sequence* sequence);

/* Image: a sequence's state as bytes, and an outline that says what they are. Once its ticket has
 * reported the length and ended without failure, any one thread may use it. */

moe_status moe_image_take(moe_sequence* sequence, int32_t length, uint64_t ticket,
                          moe_image** image, moe_message* error);
/* Gives the sequence tokens and memory. It must not run until all bytes have been written. It keeps
 * the whole pages that it has of those tokens, and the image lacks them. */
moe_status moe_image_give(moe_sequence* sequence, const int32_t* tokens, int32_t token_count,
                          const int32_t* outline, int32_t outline_count, uint64_t ticket,
                          moe_image** image, moe_message* error);
/* Returns the outline's count. */
int32_t moe_image_describe(const moe_image* image, const int32_t** outline, uint64_t* bytes);
moe_status moe_image_read(const moe_image* image, uint64_t offset, uint8_t* bytes, uint64_t count,
                          moe_message* error);
moe_status moe_image_write(moe_image* image, uint64_t offset, const uint8_t* bytes, uint64_t count,
                           moe_message* error);
void moe_image_release(moe_image* image);

/* Step: a ragged batch. An entry that samples goes on by itself with the token it drew. A step
 * takes the memory for its first pass before any later call runs, and then waits for its turn. */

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

/* Draws as a step would, but from `scores` that the host has made of `logits`. They may be minus
 * infinity. Log-probabilities come from `logits`, and `mask` may be NULL. It works on the caller's
 * thread, and fills `chosen` and `top` of `drawn`. */
moe_status moe_draw(const char* isa, const float* logits, const float* scores,
                    const moe_sampling* sampling, const int32_t* history, int32_t history_count,
                    const uint32_t* mask, moe_event* drawn, moe_message* error);

typedef enum {
  MOE_OUTPUT_LOGITS,
  MOE_OUTPUT_HIDDEN, /* what the output head would get */
  MOE_OUTPUT_LOGPROB /* one value: the log-probability of the row's target */
} moe_output;

typedef struct {
  moe_sequence* sequence;
  /* The sequence is cut back to this length first. If that is no checkpoint, the entry leaves. */
  int32_t first_position;
  const int32_t* tokens;
  int32_t token_count;
  int32_t length_limit;         /* see moe_step_limit */
  const moe_sampling* sampling; /* or NULL */
  float* logits;                /* for the last `logit_rows` tokens; must outlive the step */
  int32_t logit_rows;
  int32_t whole_length;     /* pages are taken for this many tokens at once */
  int32_t prompt_length;    /* where the reply starts, near which a checkpoint is kept */
  int32_t marks[MOE_MARKS]; /* more lengths to keep as checkpoints, or 0 */
  /* 0, or all of the tokens but the first. Each stands if it is what would have been drawn. They do
   * not count against `length_limit`. */
  int32_t draft_count;
  /* NULL, or the tokens that may be drawn: a row for each draft and one more, of `token_limit` bits
   * rounded up to words. The entry then makes one pass. */
  const uint32_t* masks;
  moe_output output;      /* what a row of `logits` holds */
  const int32_t* targets; /* a token for each row, with MOE_OUTPUT_LOGPROB */
} moe_entry;

typedef enum {
  MOE_STEP_ONCE,   /* one pass of up to MOE_QUICK_STEP_TOKENS */
  MOE_STEP_REPEAT, /* such passes, until no entry can go on */
  /* One pass of up to `step_tokens`, which lets other steps run between its blocks. An entry whose
   * work is dropped leaves it. A model has one such step at a time. */
  MOE_STEP_LONG
} moe_step_kind;

moe_status moe_step_submit(moe_model* model, const moe_entry* entries, int32_t entry_count,
                           moe_step_kind kind, uint64_t ticket, moe_step** step,
                           moe_message* error);
/* An entry runs only while its sequence would stay within `length_limit` tokens. Lowering the
 * limit drops its work at the next layer and commits nothing; raising it lets the entry rejoin. */
void moe_step_limit(moe_step* step, int32_t entry, int32_t length_limit);
/* Long steps and the others get equal shares of the engine's time. A step's time counts as that
 * divided by its weight, which starts at 1. */
void moe_step_weigh(moe_step* step, float weight);
/* Ends the step after the current pass. */
void moe_step_finish(moe_step* step);
void moe_step_release(moe_step* step);

/* Drafting with the model's own head. */

typedef struct {
  moe_sequence* sequence;
  int32_t length;       /* of the sequence; nothing is drawn if that is no checkpoint */
  int32_t latest_token; /* which follows there */
  int32_t count;
  float least_chance; /* it stops at a draft that the head trusts less; `logprob` is that chance */
  moe_sampling sampling;
  float* logits; /* NULL, or room for `count` rows that outlives the ticket */
} moe_draft_request;

/* The requests share the head's passes. Each is an `entry` of the ticket's events. */
moe_status moe_model_draft(moe_model* model, const moe_draft_request* requests, int32_t count,
                           uint64_t ticket, moe_message* error);

#ifdef __cplusplus
}
#endif

#endif
