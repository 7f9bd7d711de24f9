/* The records of moe.h that describe Vulkan devices, and what they get of a model. */
#ifndef MOE_DEVICES_H
#define MOE_DEVICES_H

#include <stdint.h>

/* Batches come in two sizes, and a part of a model may run on a device for either or for both. */
#define MOE_FEW_ROWS 1
#define MOE_MANY_ROWS 2
#define MOE_MOST_FEW_ROWS 8

#define MOE_PROBE_ROWS 32
#define MOE_MOST_DEVICE_PAGES 32768
/* The most that one uploader pins. A share has one for its cache of Experts and one for its steps.
 */
#define MOE_UPLOAD_BYTES 8388608

typedef enum { MOE_DEVICE_DISCRETE, MOE_DEVICE_INTEGRATED, MOE_DEVICE_SOFTWARE } moe_device_kind;

typedef struct {
  char name[256];
  char lacks[64]; /* empty if the device can be used */
  moe_device_kind kind;
  uint64_t card; /* the same for one GPU under two drivers */
  uint64_t free_bytes;
  uint64_t largest_buffer_bytes;
  int32_t has_integer_dots; /* that this build can use */
  int32_t has_transfer_queue;
} moe_device_info;

/* Apart from the round trip, seconds for each byte of weights: for 1 row, and for MOE_PROBE_ROWS.
 */
typedef struct {
  double round_trip_seconds;
  double few;
  double many;
  double cpu_few;
  double cpu_many;
  double upload; /* from the host's own memory, with the copy to pinned memory */
} moe_device_speed;

typedef struct {
  int32_t device; /* by the order in which they were opened */
  int32_t first_layer;
  int32_t layers;
  /* The sizes of batch for which the layers run there, and for which the head does. */
  int32_t sizes;
  int32_t head;
  /* The KV pages and the snapshots that it has room for. */
  int32_t pages;
  int32_t window_pages;
  int32_t snapshots;
  /* In a batch of many rows, an Expert with this many tokens is streamed there. 0 for none. */
  int32_t streamed_tokens;
  double piece_operations; /* the most arithmetic of attention in one submission */
} moe_device_share;

/* Room for the Experts of a share that have this size. */
typedef struct {
  int32_t share;
  int32_t slots;
  uint64_t slot_bytes;
} moe_expert_pool;

typedef enum {
  MOE_PART_PROJECTIONS = 1,
  MOE_PART_ATTENTION = 2,
  MOE_PART_FEED_FORWARD = 4, /* a dense one, or a shared Expert */
  MOE_PART_EXPERTS = 8,
  MOE_PART_HEAD = 16,
  MOE_PART_RECURRENCE = 32
} moe_device_part;

/* For a share of one layer, or of the head alone. */
typedef struct {
  int32_t parts;
  int32_t left_parts; /* that the layer has, and that stay on the CPU */
  uint64_t weight_bytes;
  uint64_t scratch_bytes; /* this and the next are shared with the device's other layers */
  uint64_t pinned_bytes;
  uint64_t snapshot_bytes;
  uint64_t page_bytes;
  int32_t window;
  uint64_t slot_bytes;
  int32_t first_key;
  int32_t experts;
} moe_device_needs;

typedef struct {
  char name[24];
  uint64_t runs;
  double seconds;
} moe_shader_time;

#endif
