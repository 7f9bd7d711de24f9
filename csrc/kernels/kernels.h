// The table of kernels that each instruction set fills in, and the data they work on.
//
// Every table computes the same bits: a sum's order never depends on the vector width or on how
// many tokens share a call. Kernels allocate nothing and check nothing. Rows of activations are
// padded to kRowGroup values, so no kernel has a tail.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace moe::kernels {

// Matrices are padded, interleaved and shared among threads in groups of this many rows.
inline constexpr int kRowGroup = 32;
inline constexpr int kPageTokens = 32;
// Attention takes one softmax over each span of positions, and merges the spans in order.
inline constexpr int kSpanTokens = 8 * kPageTokens;

constexpr int padded(int width) { return (width + kRowGroup - 1) / kRowGroup * kRowGroup; }

// Thirty-two activations of one token, as `scale * code`. The sums let a kernel apply a weight
// format's zero point once per group: index 0 covers all 32 codes, 1 and 2 their halves.
struct alignas(64) QuantizedBlock {
  static constexpr int kWidth = 32;
  int8_t codes[kWidth];
  float scale;
  int32_t negated_sum[3];
  float scaled_sum[3];
};
static_assert(sizeof(QuantizedBlock) == 64);

// outputs[token][row] = weights[row] . inputs[token], for the rows of one group
struct Product {
  const uint8_t* weights;  // interleaved
  int columns;
  const uint8_t* inputs;  // floats, or QuantizedBlocks if the format asks for them
  size_t input_bytes;     // from one row of inputs to the next
  const int32_t* gather;  // the row of inputs for each token; null if they are consecutive
  int tokens;
  float* outputs;
  size_t output_stride;
};

// Up to kRowGroup rows, as a file has them.
struct Stored {
  const uint8_t* bytes;
  int rows;
  int columns;
  const float* scales = nullptr;  // [row][run of scale_columns]
  float factor = 1;               // of the whole tensor
};

// A run of a float matrix's columns, for up to kRowGroup rows, from a file that has it transposed.
struct StoredColumns {
  const uint8_t* bytes;  // each column's weights are consecutive
  size_t stride;         // in bytes, from one column to the next
  int rows;
  int first_column;
  int count;
  int columns;  // of the whole matrix
};

inline constexpr int kWholeRow = 1 << 30;

struct Format {
  const char* name;
  int block_weights;
  int block_bytes;    // as stored
  int scale_columns;  // how many weights share a scale from another tensor; 0 if there is none
  bool quantized_input;
  size_t (*group_bytes)(int columns);  // in memory
  // Reorders the rows so that each vector lane holds one. Missing rows become zeros.
  void (*interleave)(const Stored& stored, uint8_t* group);
  void (*multiply)(const Product& product);
  void (*read_row)(const uint8_t* group, int columns, int row, float* values);
  // Copies the codes that end a group as one strip of all its rows, which is how a device reads
  // them, and returns their size. Any scales before them are in that order already.
  size_t (*join_strips)(const uint8_t* group_end, int columns, uint8_t* joined_end);
  void (*interleave_columns)(const StoredColumns& stored, uint8_t* group) = nullptr;
};

// Positions within a span.
struct Visible {
  int first;
  int end;
};

// The queries that share a KV head, against one span of its positions.
struct AttentionSpan {
  const float* const* queries;  // already scaled and encoded
  const Visible* visible;       // for each query; pages that none sees are not touched
  int query_count;
  int head_size;
  uint8_t* const* pages;  // from the span's first
  int page_count;         // to the end of the sequence, for prefetching
  size_t head_offset;     // within a page
  float* scores;          // scratch: kSpanTokens for each query
  float* partials;        // the result: partial_floats() for each query
};

// A partial is an unnormalised output, then the largest score, then the sum of the weights.
constexpr int partial_floats(int head_size) { return padded(head_size) + kRowGroup; }

inline constexpr int kLargestHead = 1024;
inline constexpr int kListQueries = 16;
// An odd number of cache lines.
inline constexpr int kWidenedStride = kLargestHead + 16;
inline constexpr int kListScratchFloats = kListQueries * kLargestHead + 8 * kWidenedStride;

// Up to kListQueries queries against up to kSpanTokens cached rows, which start with their keys.
// Every size is a multiple of kRowGroup.
struct RowList {
  const float* const* queries;
  int query_count;
  const uint8_t* const* rows;
  int row_count;
  int key_size;
  float* scores;  // [row][kListQueries]
  float* scratch;
};

// `runs` runs, each with a slot for every position of a page. The bytes of `interleaved` slots in a
// row take turns.
struct HeadPart {
  int runs = 0;
  int slot_bytes = 0;
  int interleaved = 1;
};

// What a KV head holds within a page, in order.
struct HeadLayout {
  HeadPart parts[3];

  size_t bytes() const {
    size_t total = 0;
    for (const HeadPart& part : parts) total += size_t{kPageTokens} * part.runs * part.slot_bytes;
    return total;
  }
};

struct KvFormat {
  const char* name;
  int group_bytes;         // of kRowGroup values of a row
  int head_size_step = 1;  // a head's size is a multiple of this
  HeadLayout (*head_layout)(int head_size);
  void (*store)(const float* key, const float* value, int head_size, int slot, uint8_t* head);
  void (*attend)(const AttentionSpan& span);
  // The other layout: plain rows.
  void (*narrow)(const float* values, int width, uint8_t* row);
  void (*widen)(const uint8_t* row, int width, float* values);  // whole row groups
  void (*score_list)(const RowList& list);
  void (*attend_list)(const RowList& list, int value_offset, int value_size, float* partials);
  // Unless they are null, each query goes through the first before it is scored, and each padded
  // output through the second once its spans are merged. Both work in place.
  void (*encode_query)(float* query, int size) = nullptr;
  void (*decode_output)(float* output, int size) = nullptr;

  size_t row_bytes(int width) const {
    return static_cast<size_t>(padded(width) / kRowGroup) * group_bytes;
  }
};

// out = f(g) * (u + up_offset), for g = min(gate, limit) and u = up within the limit on both sides.
// SiLU is g * sigmoid(sharpness * g). Without an up, out = f(g).
struct Gating {
  enum Function { kSilu, kGeluTanh, kRelu2 };

  float limit = __builtin_inff();
  float sharpness = 1;
  float up_offset = 0;
  Function function = kSilu;

  bool operator==(const Gating&) const = default;
};

// One token, and kRowGroup of a head's values: S = decay * S; S += key x strength * (value - key
// S); output = query S. The state S is [key_size][kRowGroup], and `to` may be `from`.
struct DeltaStep {
  const float* from;
  float* to;
  const float* query;
  const float* key;
  const float* value;
  float* output;
  int key_size;
  float decay;
  float strength;
};

// One token, and kRowGroup channels: S = decays * S + key x value; output = query S. The state is
// laid out as in DeltaStep.
struct ScanStep {
  const float* from;
  float* to;
  const float* query;
  const float* key;
  const float* value;
  const float* decays;
  float* output;
  int key_size;
};

// For kRowGroup channels, a mean of values weighted by the softmax of scores: total / sum.
// All zeros is an empty one.
struct SoftmaxMean {
  float largest[kRowGroup];
  float sum[kRowGroup];
  float total[kRowGroup];
};

// A draw among tokens. Token i waits for at least hash(key, i) / 2^64 / weights[i].
struct Race {
  const float* weights;  // padded with zeros
  int tokens;
  float least_weight;  // above zero
  uint64_t key;
  float longest_wait;
};

using FormatFamily = std::span<const Format> (*)();

struct Kernels {
  const char* isa;
  std::span<const FormatFamily> format_families;
  std::span<const KvFormat> (*float_caches)();
  const KvFormat* q8_cache;
  void (*merge_partials)(float* totals, const float* partials, int count, int head_size);
  void (*quantize)(const float* values, int width, QuantizedBlock* blocks);
  // The padding of `values` must be zero. `weight` may be null.
  void (*rms_norm)(const float* values, const float* weight, int width, float epsilon, float* out);
  void (*add_scaled)(float* total, const float* values, float scale, int width);
  void (*add_products)(float* total, const float* first, const float* second, int width);
  float (*dot)(const float* first, const float* second, int width);
  void (*activate)(const Gating& gating, const float* gate, const float* up, int width, float* out);
  // out = sigmoid(gate) * values, which is SiLU if they are the same.
  void (*sigmoid_gate)(const float* gate, const float* values, int width, float* out);
  // values = cap * tanh(values / cap)
  void (*soft_cap)(float* values, int width, float cap);
  void (*delta_rule)(const DeltaStep& step);
  void (*scan)(const ScanStep& step);
  void (*add_to_mean)(SoftmaxMean& mean, const float* scores, const float* values);
  float (*maximum)(const float* values, int width);
  // out = exp((values - shift) * scale); returns the sum. The padding must be -infinity.
  float (*exponentials)(const float* values, int width, float shift, float scale, float* out);
  // Lists the tokens that weigh enough and may not wait too long, in order. Returns their count.
  size_t (*contenders)(const Race& race, int32_t* tokens);
};

// The tables that this CPU can run, fastest first.
std::span<const Kernels* const> available();
// Each of these returns null for an unknown name.
const Kernels* find_kernels(std::string_view isa);
const Format* find_format(const Kernels& kernels, std::string_view name, bool scaled = false);
const KvFormat* find_kv_format(const Kernels& kernels, std::string_view name);

}  // namespace moe::kernels
