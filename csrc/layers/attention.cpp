#include "layers/attention.h"

#include <algorithm>

#include "layers/products.h"
#include "support/error.h"

namespace moe {
namespace {

using kernels::kPageTokens;
using kernels::kSpanTokens;

// Enough to reuse each page of the cache many times, and few enough that the scores stay in L1.
constexpr int kTaskQueries = 24;

}  // namespace

Attention::Attention(const moe_attention& description, const Limits& limits, WeightSet& weights,
                     const Rope& rope, const kernels::KvFormat& kv, size_t page_offset)
    : limits_(limits),
      heads_(description.heads),
      kv_heads_(description.kv_heads),
      head_size_(description.head_size),
      scale_(description.scale),
      rope_(rope),
      kv_(kv),
      page_offset_(page_offset) {
  constexpr int kMost = 1024;
  require(kv_heads_ >= 1 && heads_ >= kv_heads_ && heads_ <= kMost && heads_ % kv_heads_ == 0,
          "attention needs at most 1024 heads, shared equally among its KV heads");
  require(head_size_ >= rope.width() && head_size_ <= kMost,
          "a head must hold at most 1024 values, and no fewer than its rope turns");
  group_size_ = heads_ / kv_heads_;
  head_bytes_ = kernels::kv_head_elements(head_size_) * kv.element_bytes;
  partial_floats_ = kernels::partial_floats(head_size_);
  query_ = weights.add_linear(description.query, heads_ * head_size_, limits.hidden_size);
  key_ = weights.add_linear(description.key, kv_heads_ * head_size_, limits.hidden_size);
  value_ = weights.add_linear(description.value, kv_heads_ * head_size_, limits.hidden_size);
  output_ = weights.add_linear(description.output, limits.hidden_size, heads_ * head_size_);
}

void Attention::take_scratch(Arena& arena) {
  const size_t tokens = limits_.step_tokens;
  const size_t threads = limits_.threads;
  queries_ = Rows(arena, tokens, heads_ * head_size_);
  keys_ = Rows(arena, tokens, kv_heads_ * head_size_);
  values_ = Rows(arena, tokens, kv_heads_ * head_size_);
  mixed_ = Activations(arena, tokens, heads_ * head_size_);
  tasks_ = arena.take<Task>(tokens * kv_heads_ * (group_size_ / kTaskQueries + 1));
  scores_ = arena.take<float>(threads * kTaskQueries * kSpanTokens);
  partial_capacity_ = std::max(2 * threads * kTaskQueries, tokens * heads_);
  partials_ = arena.take<float>(partial_capacity_ * partial_floats_);
}

bool Attention::wants_quantized_input() const {
  return moe::wants_quantized_input({query_, key_, value_});
}

void Attention::store(const Place& place, int row) const {
  float* queries = queries_[row];
  const float scale = scale_;
  for (int head = 0; head < heads_; ++head) rope_.rotate(row, queries + head * head_size_);
  for (int i = 0; i < heads_ * head_size_; ++i) queries[i] *= scale;

  uint8_t* page = place.sequence->pages()[place.position / kPageTokens] + page_offset_;
  for (int head = 0; head < kv_heads_; ++head) {
    float* key = keys_[row] + head * head_size_;
    rope_.rotate(row, key);
    kv_.store(key, values_[row] + head * head_size_, head_size_, place.position % kPageTokens,
              page + head * head_bytes_);
  }
}

std::span<const Attention::Task> Attention::plan(const Batch& batch) const {
  Task* task = tasks_;
  for (const Segment& segment : batch.segments) {
    const int queries = segment.rows * group_size_;
    for (int head = 0; head < kv_heads_; ++head) {
      for (int first = 0; first < queries; first += kTaskQueries, ++task) {
        *task = {&segment, head, first, std::min(kTaskQueries, queries - first), 0};
        task->spans = position_of(*task, task->queries - 1) / kSpanTokens + 1;
      }
    }
  }
  return {tasks_, task};
}

int Attention::position_of(const Task& task, int query) const {
  return task.segment->first_position + (task.first_query + query) / group_size_;
}

float* Attention::head_of(const Rows& rows, const Task& task, int query) const {
  const int index = task.first_query + query;
  const int head = task.kv_head * group_size_ + index % group_size_;
  return rows[task.segment->first_row + index / group_size_] + head * head_size_;
}

void Attention::attend(const Task& task, int span, int thread, float* partials) const {
  const float* queries[kTaskQueries];
  int visible[kTaskQueries];
  for (int q = 0; q < task.queries; ++q) {
    queries[q] = head_of(queries_, task, q);
    visible[q] = std::clamp(position_of(task, q) + 1 - span * kSpanTokens, 0, kSpanTokens);
  }
  const auto pages = task.segment->sequence->pages().subspan(span * kSpanTokens / kPageTokens);
  kv_.attend({
      .queries = queries,
      .visible = visible,
      .query_count = task.queries,
      .head_size = head_size_,
      .pages = pages.data(),
      .page_count = static_cast<int>(pages.size()),
      .head_offset = page_offset_ + task.kv_head * head_bytes_,
      .scores = scores_ + thread * kTaskQueries * kSpanTokens,
      .partials = partials,
  });
}

void Attention::merge(const Compute& compute, const Task& task, int span, float* totals,
                      const float* partials) const {
  for (int q = 0; q < task.queries; ++q) {
    if (position_of(task, q) < span * kSpanTokens) continue;
    compute.kernels.merge_partial(totals + q * partial_floats_, partials + q * partial_floats_,
                                  head_size_);
  }
}

void Attention::finish(const Task& task, const float* totals) const {
  for (int q = 0; q < task.queries; ++q, totals += partial_floats_) {
    const float inverse = 1 / totals[kernels::padded(head_size_) + 1];
    std::transform(totals, totals + head_size_, head_of(mixed_.floats, task, q),
                   [inverse](float value) { return value * inverse; });
  }
}

void Attention::attend_by_task(const Compute& compute, std::span<const Task> tasks) const {
  const size_t task_floats = kTaskQueries * partial_floats_;
  compute.pool.run(static_cast<int>(tasks.size()), [&](int piece, int thread) {
    const Task& task = tasks[piece];
    float* totals = partials_ + 2 * task_floats * thread;
    attend(task, 0, thread, totals);
    for (int span = 1; span < task.spans; ++span) {
      attend(task, span, thread, totals + task_floats);
      merge(compute, task, span, totals, totals + task_floats);
    }
    finish(task, totals);
  });
}

// Decoding one long sequence gives a task for each KV head, which may be too few for the threads.
// Returns false if there are enough, or if the partials of every span would not fit.
bool Attention::attend_by_span(const Compute& compute, std::span<const Task> tasks) const {
  const int count = static_cast<int>(tasks.size());
  if (compute.pool.size() == 1 || count >= 4 * compute.pool.size()) return false;
  int spans = 0;
  size_t queries = 0;
  for (const Task& task : tasks) {
    spans = std::max(spans, task.spans);
    queries = std::max<size_t>(queries, task.queries);
  }
  if (spans == 1 || queries * spans * count > partial_capacity_) return false;

  const auto partials = [&](int task, int span) {
    return partials_ + (task * spans + span) * queries * partial_floats_;
  };
  compute.pool.run(count * spans, [&](int piece, int thread) {
    const int task = piece / spans;
    const int span = piece % spans;
    if (span < tasks[task].spans) attend(tasks[task], span, thread, partials(task, span));
  });
  compute.pool.run(count, [&](int task, int /*thread*/) {
    for (int span = 1; span < tasks[task].spans; ++span) {
      merge(compute, tasks[task], span, partials(task, 0), partials(task, span));
    }
    finish(tasks[task], partials(task, 0));
  });
  return true;
}

void Attention::run(const Compute& compute, const Batch& batch, const Activations& input,
                    const Rows& output) {
  const Selection all{0, batch.rows()};
  project(compute, input, all, {{query_, queries_}, {key_, keys_}, {value_, values_}});
  compute.pool.for_rows(batch.rows(), [&](int row) { store(batch.places[row], row); });

  const std::span<const Task> tasks = plan(batch);
  if (!attend_by_span(compute, tasks)) attend_by_task(compute, tasks);

  if (moe::wants_quantized_input({output_})) {
    compute.pool.for_rows(batch.rows(), [&](int row) {
      compute.kernels.quantize(mixed_.floats[row], heads_ * head_size_, mixed_.quantized(row));
    });
  }
  project(compute, mixed_, all, {{output_, output}});
}

}  // namespace moe
