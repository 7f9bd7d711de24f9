#include "layers/embeddings/ngram_embedding.h"

#include "layers/operations/products.h"
#include "layers/operations/scalars.h"

namespace moe {
namespace {

// Between runs of this many tokens, a cancel is noticed.
constexpr int kRunTokens = 32;

}  // namespace

NgramEmbedding::NgramEmbedding(const moe_ngram_embedding& description, const Parts& parts)
    : limits_(parts.limits),
      row_size_(checked_count(description.row_size, "the size of an n-gram's row")),
      heads_per_length_(checked_count(description.heads_per_length, "an n-gram's heads")),
      heads_(checked_count(
          (checked_count(description.longest, "an n-gram's length") - 1) * heads_per_length_,
          "the heads of all n-grams")),
      boundary_token_(description.boundary_token),
      width_(limits_.streams * whole_groups(limits_.hidden_size, "the hidden size", 1 << 16)),
      table_(parts.weights.add_row_table(listed(description.table, description.table_count),
                                         row_size_, limits_.threads)),
      convolution_(description.convolution, parts, width_),
      log_(parts, width_) {
  WeightSet& weights = parts.weights;
  add_hashes(description, weights);
  key_ = weights.add_linear(description.key, width_, heads_ * row_size_);
  value_ = weights.add_linear(description.value, limits_.hidden_size, heads_ * row_size_);
  key_norm_ = weights.add_norm(description.key_norm, width_);
  query_norm_ = weights.add_norm(description.query_norm, width_);
  convolution_norm_ = weights.add_norm(description.convolution_norm, width_);
}

void NgramEmbedding::add_hashes(const moe_ngram_embedding& description, WeightSet& weights) {
  using Values = std::span<const int64_t>;
  const auto positive = [](Values values) {
    return std::all_of(values.begin(), values.end(), [](int64_t value) { return value > 0; });
  };
  multipliers_ =
      weights.add_integers(description.multipliers, description.longest, positive, "be positive");
  head_rows_ = weights.add_integers(description.head_rows, heads_, positive, "be positive");
  const auto within = [sizes = head_rows_, rows = table_->rows()](Values offsets) {
    for (size_t head = 0; head < offsets.size(); ++head) {
      if (offsets[head] < 0 || offsets[head] > rows - (*sizes)[head]) return false;
    }
    return true;
  };
  head_offsets_ = weights.add_integers(description.head_offsets, heads_, within,
                                       "keep every head within the n-gram table");
}

void NgramEmbedding::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  embedded_ = Activations(arena, tokens, heads_ * row_size_);
  keys_ = Rows(arena, tokens, width_);
  values_ = Rows(arena, tokens, limits_.hidden_size);
  gated_ = Rows(arena, tokens, width_);
}

int64_t NgramEmbedding::table_row(const Place& place, int head) const {
  const std::span<const int32_t> tokens = place.sequence->tokens();
  uint64_t hash = 0;
  bool cut = false;
  for (int back = 0; back < head / heads_per_length_ + 2; ++back) {
    const int position = place.position - back;
    cut = cut || position < 0 || (back > 0 && tokens[position] == boundary_token_);
    const auto token = static_cast<uint64_t>(cut ? boundary_token_ : tokens[position]);
    hash ^= token * static_cast<uint64_t>((*multipliers_)[back]);
  }
  const int64_t rows = (*head_rows_)[head];
  const int64_t rest = static_cast<int64_t>(hash) % rows;
  return (*head_offsets_)[head] + (rest < 0 ? rest + rows : rest);
}

void NgramEmbedding::expect(const Compute& compute, const Batch& batch) const {
  for (const Segment& segment : batch.segments) {
    for (int done = 0; done < segment.rows && batch.supervisor->wants(segment);
         done += kRunTokens) {
      compute.pool.for_rows(std::min(kRunTokens, segment.rows - done) * heads_, [&](int piece) {
        const Place& place = batch.places[segment.first_row + done + piece / heads_];
        table_->expect(table_row(place, piece % heads_));
      });
    }
  }
}

void NgramEmbedding::read(const Compute& compute, const Batch& batch,
                          const Segment& segment) const {
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  for (int done = 0; done < segment.rows && batch.supervisor->wants(segment); done += kRunTokens) {
    compute.pool.run(std::min(kRunTokens, segment.rows - done) * heads_,
                     [&](int piece, int thread) {
                       const int row = segment.first_row + done + piece / heads_;
                       const int head = piece % heads_;
                       try {
                         if (failed) return;
                         table_->read(table_row(batch.places[row], head), thread,
                                      embedded_.floats[row] + head * row_size_);
                       } catch (...) {
                         if (!failed.exchange(true)) failure = std::current_exception();
                       }
                     });
    if (failure) batch.supervisor->fail(segment, failure);
  }
}

// Adds the gated value to each stream, and leaves it normalised for the convolution.
void NgramEmbedding::gate(const Compute& compute, int row, float* streams) const {
  constexpr float kLeastMatch = 1e-6F;
  const int size = limits_.hidden_size;
  for (int first = 0; first < width_; first += size) {
    float* key = keys_[row] + first;
    float* gated = gated_[row] + first;
    normalise(compute, key_norm_, key, size, first);
    std::copy_n(streams + first, size, gated);
    normalise(compute, query_norm_, gated, size, first);
    const float match = compute.kernels.dot(key, gated, size) / std::sqrt(static_cast<float>(size));
    const float root = std::sqrt(std::max(std::abs(match), kLeastMatch));
    std::copy_n(values_[row], size, gated);
    multiply(gated, size, sigmoid(match == 0 ? 0 : std::copysign(root, match)));
    compute.kernels.add_scaled(streams + first, gated, 1, size);
    normalise(compute, convolution_norm_, gated, size, first);
  }
}

void NgramEmbedding::run(const Compute& compute, const Batch& batch, const Activations& /*input*/,
                         const Rows& output) {
  const int rows = batch.rows();
  for (const Segment& segment : batch.segments) read(compute, batch, segment);
  if (moe::wants_quantized_input({key_, value_})) {
    compute.pool.for_rows(rows, [&](int row) {
      compute.kernels.quantize(embedded_.floats[row], heads_ * row_size_, embedded_.quantized(row));
    });
  }
  project(compute, embedded_, {0, rows}, {{key_, keys_}, {value_, values_}});
  compute.pool.for_rows(rows, [&](int row) { gate(compute, row, output[row]); });
  compute.pool.for_rows(rows, [&](int row) {
    log_.save(batch.places[row], gated_[row]);
    convolution_.apply(compute, batch, gated_, row, keys_[row]);
    compute.kernels.add_scaled(output[row], keys_[row], 1, width_);
  });
  convolution_.remember(compute, batch, gated_);
}

void NgramEmbedding::replay(const Compute& compute, const Batch& batch) {
  for (int row = 0; row < batch.rows(); ++row) log_.load(batch.places[row], gated_[row]);
  convolution_.remember(compute, batch, gated_);
}

}  // namespace moe
