// What the host and the shaders must agree on. Both C++ and GLSL read this file, so it keeps to
// what they share. `Address` and `Word` are 64 and 32 bits; an address of 0 means none.
// Strides are in floats.

// The weight formats that have a decoder, by their names in kernels/formats.
// clang-format off
#define MOE_DEVICE_FORMATS(X) \
  X(F32, 0) X(F16, 1) X(BF16, 2) X(FP8, 3) X(INT8, 4) X(MXFP4, 5) X(IQ4_NL, 6) \
  X(Q2_0, 7) X(Q4_0, 8) X(Q4_1, 9) X(Q5_0, 10) X(Q5_1, 11) X(Q8_0, 12) \
  X(Q2_K, 13) X(Q3_K, 14) X(Q4_K, 15) X(Q5_K, 16) X(Q6_K, 17) X(Q8_K, 18) X(IQ4_XS, 19) \
  X(IQ2_XXS, 20) X(IQ2_XS, 21) X(IQ2_S, 22) X(IQ3_XXS, 23) X(IQ3_S, 24)
// clang-format on

const Word kKvFloat32 = 0;
const Word kKvFloat16 = 1;
const Word kKvBfloat16 = 2;

const Word kWideGroup = 256;  // the most threads of a workgroup
const Word kTileRows = 64;
const Word kTileTokens = 32;
const Word kTaskQueries = 8;
const Word kLargestHead = 256;
const Word kNoSlot = 0xFFFFFFFFU;

// Some tokens that go through one Expert. They own the slots from `first` on.
struct Tile {
  Address weights;
  Word first;
  Word count;
};

// outputs[token][row] = weights[row] . inputs[token] + bias[row]
struct ProductArguments {
  Address count;    // of tokens, or of tiles
  Address weights;  // with tiles, this and `bias` are offsets from a tile's weights
  Address bias;
  Address codebook;
  Address inputs;
  Address outputs;
  Address tiles;
  Address gather;  // the row of inputs for each slot
  Word groups;     // of 32 rows
  Word group_bytes;
  Word columns;
  Word input_stride;
  Word output_stride;
  // From one matrix of a stack to the next.
  Word input_step;
  Word output_step;
};

struct NormaliseArguments {
  Address count;
  Address values;
  Address weight;
  Word stride;
  Word width;
  float epsilon;
};

struct GateArguments {
  Address count;
  Address gates;  // without them, the activation takes the ups alone
  Address ups;    // without them, gates and ups alternate
  Address outputs;
  Word input_stride;
  Word output_stride;
  Word width;
  float limit;
  float sharpness;
  float up_offset;
};

struct Term {
  Word slot;
  float weight;
};

struct CombineArguments {
  Address count;
  Address terms;  // `top_k` for each row
  Address slots;
  Address shared_outputs;
  Address shared_gates;
  Address outputs;
  Word top_k;
  Word stride;
  Word gate_stride;
  Word width;
};

// A cell is a position's place in the cache: 32 times its page's slot, plus its place in the page.
struct RotateArguments {
  Address count;
  Address heads;
  Address norm;
  Address angles;
  Address values;  // with these, the heads are keys, and both go into the cache
  Address cache;
  Address cells;
  Word stride;
  Word head_stride;
  Word size;
  Word angle_stride;
  Word pairs;
  Word start;
  Word adjacent;
  Word page_elements;
  Word head_elements;
  float epsilon;
  float scale;
};

// Queries of one sequence that read one KV head, numbered by token and then by head.
struct Task {
  Word first_row;
  Word first_position;
  Word first_query;
  Word queries;
  Word pages;  // where the sequence's page 0 would be in the table; it may wrap around
};

// A partial is a head's unnormalised output, its largest score, and the sum of its weights.
struct AttendArguments {
  Address count;
  Address tasks;
  Address table;  // each page's slot
  Address queries;
  Address cache;
  Address partials;  // [row][head][split]
  Word query_stride;
  Word head_stride;
  Word heads;
  Word group_size;
  Word window;
  Word page_elements;
  Word head_elements;
};

struct MergeArguments {
  Address count;
  Address partials;
  Address sinks;
  Address gates;
  Address outputs;
  Word splits;
  Word size;
  Word gate_stride;
  Word gate_head_stride;
  Word output_stride;
};
