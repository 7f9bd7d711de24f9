/* How a model is described to the core. Private, like moe.h.
 *
 * Each struct mirrors the class of moe_sdk.ir that documents it, field for field and by name. A
 * null pointer, or a tensor with no format, is a part that the model does not have. A pointer
 * with a `_count` beside it is a list. */
#ifndef MOE_BLOCKS_H
#define MOE_BLOCKS_H

#include <stdint.h>

#define MOE_NAME_BYTES 160

/* The factors of a tensor that does not hold its own: a grid with one for each tile of weights. */
typedef struct {
  char format[8]; /* one of those in weights/scales.cpp; empty if there are none */
  int32_t file;
  int32_t tile_rows;
  int32_t columns;   /* of the grid; they share the tensor's equally */
  int32_t first_row; /* the tensor may be a run of the rows that the grid covers */
  uint64_t offset;
} moe_scales;

typedef struct {
  char name[MOE_NAME_BYTES]; /* for messages */
  char format[16];
  int32_t file;
  int32_t rows; /* as stored */
  int32_t columns;
  int32_t transposed; /* the stored rows are the matrix's columns */
  uint64_t offset;
  uint64_t bytes;
  moe_scales scales;
  moe_scales factor; /* one more for the whole tensor, which only NVFP4 has */
} moe_tensor;

/* Either a tensor of I32 or I64, or the values themselves. */
typedef struct {
  moe_tensor tensor;
  const int64_t* values;
  int32_t values_count;
} moe_integers;

typedef struct {
  moe_tensor weight;
  moe_tensor bias;
} moe_linear;

typedef struct {
  moe_tensor weight;
  float epsilon;
  float offset;
  float scale;
} moe_norm;

typedef struct {
  const float* frequencies;
  int32_t frequencies_count;
  char pairing[16];
  moe_tensor divisors;
  float magnitude;
  int32_t start;
} moe_rope;

/* Mixers */

typedef struct {
  moe_linear value;
  int32_t size;
  int32_t ratio;
  moe_norm norm;
  moe_rope rope;
  const moe_linear* gate;
  moe_tensor slot_bias;
  int32_t overlap;
} moe_compressor;

typedef struct {
  moe_linear query;
  int32_t heads;
  moe_compressor keys;
  int32_t top_k;
  const moe_norm* query_norm;
  const moe_linear* head_weights;
} moe_indexer;

typedef struct {
  moe_linear down;
  moe_norm norm;
  int32_t size;
} moe_bottleneck;

typedef struct {
  moe_linear query;
  moe_linear key;
  moe_linear value;
  moe_linear output;
  int32_t heads;
  int32_t kv_heads;
  int32_t head_size;
  float scale;
  moe_rope rope;
  int32_t window;
  moe_tensor sinks;
  const moe_norm* query_norm;
  const moe_norm* key_norm;
  int32_t norms_span_heads;
  int32_t gated;
  const moe_indexer* indexer;
  const float* value_epsilon;
} moe_attention;

typedef struct {
  moe_linear query;
  moe_linear latent;
  moe_norm latent_norm;
  const moe_tensor* key_maps;
  int32_t key_maps_count;
  const moe_tensor* value_maps;
  int32_t value_maps_count;
  moe_linear output;
  int32_t latent_size;
  int32_t key_size;
  int32_t value_size;
  float scale;
  moe_rope rope;
  const moe_bottleneck* bottleneck;
} moe_latent_attention;

typedef struct {
  moe_bottleneck bottleneck;
  moe_linear query;
  moe_linear key_value;
  moe_norm key_value_norm;
  const moe_tensor* group_outputs;
  int32_t group_outputs_count;
  int32_t group_size;
  moe_linear output;
  int32_t heads;
  int32_t head_size;
  float scale;
  moe_rope rope;
  int32_t window;
  moe_tensor sinks;
  const moe_compressor* compressor;
  const moe_indexer* indexer;
} moe_compressed_attention;

typedef struct {
  moe_tensor weight;
  int32_t taps;
  int32_t dilation;
  moe_tensor bias;
} moe_convolution;

typedef struct {
  moe_linear query_key_value;
  moe_convolution convolution;
  moe_linear step;
  moe_tensor step_bias;
  moe_tensor decay;
  moe_linear strength;
  moe_norm norm;
  moe_linear gate;
  moe_linear output;
  int32_t key_heads;
  int32_t value_heads;
  int32_t key_size;
  int32_t value_size;
  char gate_activation[16];
  int32_t decay_is_logarithm;
  int32_t heads_cycle;
} moe_delta_net;

typedef struct {
  moe_linear input;
  moe_convolution convolution;
  moe_linear step;
  moe_tensor step_bias;
  moe_tensor decay;
  moe_tensor skip;
  moe_linear gate;
  moe_norm norm;
  moe_linear output;
  int32_t heads;
  int32_t head_size;
  int32_t groups;
  int32_t state_size;
  float least_step;
  float most_step;
  int32_t decay_is_logarithm;
} moe_mamba2;

/* Feed-forwards */

typedef struct {
  float limit;
  float sharpness;
  float up_offset;
  char function[16];
} moe_activation;

typedef struct {
  moe_linear gate;
  moe_linear up;
  moe_linear down;
  int32_t width;
  moe_activation activation;
} moe_feed_forward;

typedef struct {
  int32_t count;
  int32_t top_k;
  int32_t scored_by;
} moe_expert_groups;

typedef struct {
  moe_linear down;
  moe_linear up;
  int32_t size;
} moe_expert_latent;

typedef struct {
  moe_linear router;
  const moe_feed_forward* experts;
  int32_t experts_count;
  int32_t top_k;
  char scoring[16];
  int32_t renormalise;
  float scale;
  moe_tensor choice_bias;
  const moe_integers* choices;
  const moe_feed_forward* shared;
  const moe_linear* shared_gate;
  const moe_expert_groups* groups;
  moe_tensor expert_scales;
  const moe_norm* router_input;
  const moe_expert_latent* latent;
} moe_mixture;

/* The residual streams */

typedef struct {
  moe_tensor weight;
  moe_tensor bias;
  moe_tensor scales;
  float epsilon;
  int32_t iterations;
  moe_norm norm;
} moe_sinkhorn_streams;

typedef struct {
  moe_norm norm;
  moe_linear down;
  moe_linear up;
  int32_t rank;
  const moe_linear* inject;
} moe_gated_streams;

typedef struct {
  const moe_tensor* table;
  int32_t table_count;
  int32_t row_size;
  int32_t longest;
  int32_t heads_per_length;
  moe_integers multipliers;
  moe_integers head_rows;
  moe_integers head_offsets;
  int32_t boundary_token;
  moe_linear key;
  moe_linear value;
  moe_norm key_norm;
  moe_norm query_norm;
  moe_norm convolution_norm;
  moe_convolution convolution;
} moe_ngram_embedding;

/* In an input, a block and a stage, one pointer is set. */

typedef struct {
  const moe_norm* norm;
  const moe_sinkhorn_streams* sinkhorn_streams;
  const moe_gated_streams* gated_streams;
} moe_input;

typedef struct {
  const moe_attention* attention;
  const moe_latent_attention* latent_attention;
  const moe_compressed_attention* compressed_attention;
  const moe_delta_net* delta_net;
  const moe_mamba2* mamba2;
  const moe_feed_forward* feed_forward;
  const moe_mixture* mixture;
} moe_block;

typedef struct {
  moe_input input;
  moe_block block;
  const moe_norm* output_norm;
  float scale;
} moe_sublayer;

typedef struct {
  const moe_sublayer* sublayers;
  int32_t sublayers_count;
  const moe_norm* output_norm;
} moe_parallel;

typedef struct {
  const moe_sublayer* sublayer;
  const moe_parallel* parallel;
  const moe_ngram_embedding* ngram_embedding;
} moe_stage;

/* A Sequential. A Layer is written out as one. */
typedef struct {
  const moe_stage* sublayers;
  int32_t sublayers_count;
  moe_tensor gain;
} moe_layer;

/* Draft heads */

typedef struct {
  moe_norm embedding_norm;
  moe_norm hidden_norm;
  moe_tensor embedding;
  moe_tensor hidden;
  moe_layer layer;
  moe_input head_input;
  int32_t after_norm;
  char stream_norm[16];
} moe_mtp_head;

typedef struct {
  moe_tensor embedding;
  moe_tensor head;
  int32_t rank;
  const moe_linear* confidence;
  int32_t after_norm;
} moe_markov;

typedef struct {
  moe_tensor head;
  int32_t size;
  const moe_integers* tokens;
  int32_t tokens_are_offsets;
} moe_draft_output;

typedef struct {
  moe_tensor base;
  moe_linear projection;
  int32_t taps;
  int32_t group_size;
} moe_block_convolution;

typedef struct {
  moe_tensor predecessors;
  moe_tensor successors;
  moe_linear hidden;
  int32_t rank;
  int32_t top_k;
} moe_selector;

typedef struct {
  const int32_t* taps;
  int32_t taps_count;
  moe_linear context;
  moe_norm context_norm;
  const moe_layer* layers;
  int32_t layers_count;
  const int32_t* causal;
  int32_t causal_count;
  moe_input head_input;
  int32_t block_size;
  int32_t mask_token;
  int32_t first_row_drafts;
  const moe_markov* markov;
  float embedding_scale; /* 0 for the model's, as with the next */
  float logit_scale;
  float logit_cap; /* 0 for none */
  const moe_block_convolution* convolutions;
  int32_t convolutions_count;
  const moe_selector* selector;
  moe_tensor embedding;
  const moe_draft_output* output;
} moe_block_head;

typedef struct {
  const int32_t* taps;
  int32_t taps_count;
  const moe_norm* tap_norms;
  int32_t tap_norms_count;
  moe_linear context;
  moe_norm embedding_norm;
  moe_layer layer;
  moe_input head_input;
  int32_t normed_residual;
  int32_t after_norm;
  moe_tensor embedding;
  const moe_draft_output* output;
} moe_eagle_head;

/* At most one pointer is set. */
typedef struct {
  const moe_mtp_head* mtp_head;
  const moe_block_head* block_head;
  const moe_eagle_head* eagle_head;
} moe_draft_head;

/* A ModelIR without its layers. */
typedef struct {
  moe_tensor embedding;
  float embedding_scale;
  int32_t streams;
  moe_input head_input;
  moe_tensor head;
  float logit_scale;
  moe_draft_head draft_head;
  float logit_cap; /* 0 for none */
} moe_network;

#endif
