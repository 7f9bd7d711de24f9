// What a device needs to know to mix in a mixer's place. The `Rows` stand for the buffers that the
// mixer's projections write and read.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "layers/operations/convolution.h"
#include "layers/operations/row_log.h"

namespace moe {

// The same columns of each of a row's groups, which move to another buffer before the mixing.
struct Move {
  struct Side {
    const Rows* rows;
    int column;
    int step;  // from one group to the next
  };

  void apply(int row) const {
    for (int group = 0; group < groups; ++group) {
      std::copy_n((*from.rows)[row] + from.column + group * from.step, width,
                  (*to.rows)[row] + to.column + group * to.step);
    }
  }

  Side from;
  Side to;
  int groups;
  int width;
};

// Attention over a range of positions.
struct AttentionSpec {
  const kernels::KvFormat& kv;
  bool is_latent = false;  // a position is then one row, which starts with its value
  size_t page_offset;
  size_t page_bytes;
  int window = 0;

  int heads;
  int kv_heads = 1;
  int key_size;
  int value_size;
  int query_stride;  // a gate may follow each query
  float scale;
  const Vector* sinks = nullptr;
  const Rope& rope;
  int rope_start;
  Norm query_norm{};
  Norm key_norm;  // of the first `value_size` values
  std::optional<Norm> value_norm{};
  bool norms_span_heads = false;

  std::vector<Move> moves{};
  const Rows& queries;
  const Rows& keys;
  const Rows* values = nullptr;  // without them, the keys' projection serves
  const Rows& mixed;             // with `key_size` for each head
  // Writes a position's finished keys and values to the host's page.
  std::function<void(const Place&, const float* keys, const float* values)> store;
};

// A convolution, and then a delta net or Mamba-2's scan.
struct RecurrenceSpec {
  enum class Gate { kSiluThenNorm, kNormThenSilu, kNormThenSigmoid };
  struct Logged {
    const Rows& rows;
    const RowLog& log;
  };

  const Convolution& convolution;
  size_t state_offset;
  int key_size;
  int key_heads;
  int heads;
  int head_size;
  bool heads_cycle = false;
  // Among the convolution's channels.
  int query_column;
  int key_column;
  int value_column;

  const Vector* rates;
  const Vector* step_bias;
  const Vector* skip = nullptr;
  float least_step = 0;
  float most_step = __builtin_inff();
  Gate gate;
  Norm norm;
  int norm_width;
  int norm_step;  // in the norm's weights, from one group to the next

  std::vector<Move> moves{};
  // The convolution's inputs, the steps, and for a delta net the strengths.
  std::vector<Logged> inputs;
  const Rows& gates;
  const Rows& mixed;
};

}  // namespace moe
