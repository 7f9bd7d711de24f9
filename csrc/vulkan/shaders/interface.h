// What the host and the shaders must agree on. Both C++ and GLSL read this file, so it keeps to
// what they share. `Address` and `Word` are 64 and 32 bits; an address of 0 means none.
// Strides are in floats, unless their names give another unit.

// The weight formats, by their names in kernels/formats. Those up to FP8 take float inputs.
// clang-format off
#define MOE_DEVICE_FORMATS(X) \
  X(F32, 0) X(F16, 1) X(BF16, 2) X(FP8, 3) X(INT8, 4) X(MXFP4, 5) X(IQ4_NL, 6) \
  X(Q2_0, 7) X(Q4_0, 8) X(Q4_1, 9) X(Q5_0, 10) X(Q5_1, 11) X(Q8_0, 12) \
  X(Q2_K, 13) X(Q3_K, 14) X(Q4_K, 15) X(Q5_K, 16) X(Q6_K, 17) X(Q8_K, 18) X(IQ4_XS, 19) \
  X(IQ2_XXS, 20) X(IQ2_XS, 21) X(IQ2_S, 22) X(IQ3_XXS, 23) X(IQ3_S, 24) \
  X(IQ1_S, 25) X(IQ1_M, 26) X(NVFP4, 27) X(INT4, 28) X(INT4_F32, 29)
// clang-format on

const Word kKvFloat32 = 0;
const Word kKvFloat16 = 1;
const Word kKvBfloat16 = 2;
const Word kKvQ8 = 3;

const Word kWideGroup = 256;  // the most threads of a workgroup
const Word kQuadGroup = 64;   // for shaders whose threads take four values each
const Word kTileRows = 64;
const Word kTileTokens = 32;
const Word kTaskQueries = 8;
const Word kChunkPositions = kWideGroup;
// Shared memory and registers set these three.
const Word kLargestHead = 640;
const Word kLargestStateKey = 256;
const Word kMostExperts = 2048;

// A block is 32 activations as the CPU rounds them: their codes, their scale, and the scale times
// the sum of each half of the codes.
const Word kBlockBytes = 48;

// Rows of activations. Without `blocks` they are not quantized.
struct Target {
  Address floats;
  Address blocks;
  Word stride;
  Word block_row_bytes;
};

// Products.

// Some tokens that go through one Expert. They are the sorted pairs from `first` on.
struct Tile {
  Address weights;
  Word first;
  Word count;
};

struct Counts {
  Word pairs;
  Word tiles;
};

// outputs[token][row] = weights[row] . inputs[token] + bias[row]
struct ProductArguments {
  Address weights;  // with tiles, this and `bias` are offsets from a tile's weights
  Address bias;
  Address codebook;
  Address inputs;  // floats, or blocks for the integer shaders
  Address outputs;
  Address counts;
  Address tiles;
  Address order;  // the number of each sorted pair
  Word top_k;     // if it is given, `order` gathers the inputs; if not, it scatters the outputs
  Word tokens;
  Word groups;  // of 32 rows
  Word group_bytes;
  Word columns;
  Word input_row_bytes;
  Word output_stride;
  // From one matrix of a stack to the next.
  Word input_step_bytes;
  Word output_step;
};

// Rows.

// What the shader for norms does.
const Word kNormOnly = 0;
const Word kQuantizeOnly = 1;
const Word kSiluThenNorm = 2;
const Word kNormThenSilu = 3;
const Word kNormThenSigmoid = 4;

struct NormaliseArguments {
  Target target;
  Address source;
  Address weight;
  Address gates;  // with the stride of the source
  Word source_stride;
  Word width;        // of a group, which has a norm of its own
  Word weight_step;  // from one group to the next
  float epsilon;
};

struct GateArguments {
  Target target;
  Address counts;  // without it, there are `rows`
  Address gates;   // without them, the activation takes the ups alone
  Address ups;     // without them, gates and ups alternate
  Word rows;
  Word input_stride;
  Word width;
  float input_scale;
  float limit;
  float sharpness;
  float up_offset;
};

// Moves the same columns of each of a row's groups.
struct CopyArguments {
  Address source;
  Address target;
  Word source_stride;
  Word target_stride;
  Word source_step;
  Word target_step;
  Word width;
};

// Residual streams.

const Word kOneStream = 0;
const Word kGatedStreams = 1;
const Word kSinkhornStreams = 2;

struct SettleArguments {
  Address shares;
  Address scales;
  Address bias;
  Word rows;
  Word stride;
  Word iterations;
  float epsilon;
};

struct BlendArguments {
  Target target;
  Address streams;
  Address shares;  // a gate for each value, or a share for each stream
  Word stride;
  Word share_stride;
  Word width;
};

// For one stream: streams = kept * streams + scale * outputs
struct JoinArguments {
  Address streams;
  Address outputs;
  Address shares;
  Word stride;
  Word output_stride;
  Word share_stride;
  Word width;
  float kept;
  float scale;
};

// Mixtures. A pair is a token and one of its Experts, numbered by row and then by rank.

struct Pair {
  Word expert;
  float weight;
  Word is_on_device;
};

struct RouteArguments {
  Address logits;
  Address choice_bias;
  Address expert_scales;
  Address given;  // each pair's Expert, if a table chooses them
  Address pairs;
  Word stride;
  Word top_k;
  Word groups;
  Word top_groups;
  Word scored_by;
  Word renormalise;
  float scale;
};

struct SortArguments {
  Address experts;  // the address of each
  Address pairs;
  Address order;
  Address tiles;
  Address counts;
  Word pair_count;
  Word tile_tokens;
};

struct CombineArguments {
  Address pairs;
  Address pair_outputs;
  Address shared_outputs;
  Address shared_gates;
  Address host_sums;
  Address outputs;
  Word top_k;
  Word stride;
  Word gate_stride;
  Word width;
};

// Attention.

// A position's place in the cache. Without a page, only the host keeps it.
struct Cell {
  Address page;
  Word slot;
  Word unused;
};

struct RotateArguments {
  Address heads;
  Address norm;
  Address angles;
  Address cells;  // with these, the heads are keys, and go into the cache
  Address raw_values;
  Address values;
  Word stride;
  Word head_stride;
  Word norm_width;
  Word angle_stride;
  Word pairs;
  Word start;
  Word adjacent;
  Word head_bytes;
  float epsilon;
  float value_epsilon;  // negative if values have no norm
  float scale;
};

// Queries of one sequence that read one KV head, numbered by token and then by head, against a
// range of its pages.
struct Task {
  Word first_row;
  Word first_position;
  Word first_query;
  Word queries;
  Word first_page;
  Word end_page;
  Word first_entry;  // in the table
  Word resumes;      // whether the partials hold earlier pages
};

// A partial is a head's unnormalised output, its largest score, and the sum of its weights.
struct AttendArguments {
  Address tasks;
  Address table;  // the address of each page
  Address queries;
  Address partials;  // [row][head][split]
  Word query_stride;
  Word head_stride;
  Word heads;
  Word group_size;
  Word window;
  Word head_bytes;
};

struct MergeArguments {
  Target target;
  Address partials;
  Address sinks;
  Address gates;
  Word heads;
  Word splits;
  Word size;
  Word head_stride;
  Word gate_stride;
  Word gate_head_stride;
};

// Recurrences, over consecutive rows of one sequence. Without `from`, the state starts as zeros.

struct ConvolveArguments {
  Address from;
  Address to;
  Address inputs;
  Address outputs;
  Address weight;  // [tap][channel]
  Address bias;
  Word rows;
  Word stride;
  Word channels;
  Word taps;
  Word dilation;
};

struct RecurArguments {
  Address from;
  Address to;
  Address inputs;
  Address steps;
  Address strengths;  // with the stride of the steps
  Address rates;
  Address step_bias;
  Address skip;
  Address outputs;
  Word rows;
  Word input_stride;
  Word step_stride;
  Word output_stride;
  Word query_column;
  Word key_column;
  Word value_column;
  Word head_size;
  Word key_heads;
  Word heads_cycle;
  float least_step;
  float most_step;
};
