#include "vulkan/attention_program.h"

#include <string_view>

namespace moe::vulkan {
namespace {

using kernels::kPageTokens;

// For a small batch, positions are split among workgroups, so that even one token fills a device.
constexpr Word kMostSplits = 32;
Word splits_for(Word rows) { return std::max<Word>(1, kMostSplits / rows); }

// Each row may be a sequence of its own.
Word most_tasks(const PagedCache::Shape& shape, int rows) {
  return rows * parts_of(shape.heads / shape.kv_heads, kTaskQueries);
}

// Drivers reset a device whose work takes seconds, so the CPU attends where that might be so.
bool ends_in_time(const PagedCache::Shape& shape, const Batch& batch, moe_device_kind kind) {
  double pairs = 0;
  for (const Segment& segment : batch.segments) {
    const int length = segment.first_position + segment.rows;
    pairs += 1.0 * segment.rows * (shape.window > 0 ? std::min(shape.window, length) : length);
  }
  const double operations = 4 * pairs * shape.heads * shape.head_size;
  return operations <= (kind == MOE_DEVICE_DISCRETE ? 1e12 : 1e11);
}

// The shaders read no other type, so attention with any other stays on the CPU.
std::optional<Word> kv_type_of(std::string_view name) {
  if (name == "f32") return kKvFloat32;
  if (name == "f16") return kKvFloat16;
  if (name == "bf16") return kKvBfloat16;
  return std::nullopt;
}

}  // namespace

bool AttentionProgram::can_run(const Attention& attention, const Limits& limits) {
  const auto spec = attention.spec();
  return spec && kv_type_of(spec->cache.format().name) &&
         spec->cache.shape().head_size <= static_cast<int>(kLargestHead) &&
         most_tasks(spec->cache.shape(), limits.step_tokens) <= UINT16_MAX;
}

AttentionProgram::AttentionProgram(Requirements& requirements, Sublayer& sublayer,
                                   const Attention& attention, KvMirror& mirror, int sizes)
    : spec_(attention.spec().value()),
      shape_(spec_.cache.shape()),
      kv_type_(kv_type_of(spec_.cache.format().name).value()),
      head_elements_(static_cast<size_t>(shape_.head_size + kernels::padded(shape_.head_size)) *
                     kernels::kPageTokens),
      most_rows_(requirements.limits.step_tokens),
      sizes_(sizes),
      mirror_(mirror),
      layer_(mirror.add(spec_.cache)),
      projections_only_(requirements, sublayer, attention, sizes),
      layout_(requirements),
      io_(requirements, layout_, sublayer),
      sinks_(requirements.weights.add(spec_.cache.sinks(), shape_.heads)) {
  Weights& weights = requirements.weights;
  const int size = shape_.head_size;
  query_ = weights.add(spec_.query);
  key_ = weights.add(spec_.key);
  value_ = weights.add(spec_.value);
  output_ = weights.add(spec_.output);
  query_norm_ = weights.add(spec_.query_norm, (spec_.norms_span_heads ? shape_.heads : 1) * size);
  key_norm_ = weights.add(spec_.key_norm, (spec_.norms_span_heads ? shape_.kv_heads : 1) * size);

  angles_ = layout_.staged_area(most_rows_, Layout::row_bytes(spec_.rope.width()));
  cells_ = layout_.staged_area(most_rows_, sizeof(Word));
  tasks_ = layout_.staged_area(most_tasks(shape_, most_rows_), sizeof(Task));
  table_ = layout_.staged_area(mirror.most_entries(), sizeof(Word));
  keys_ = layout_.staged_area(most_rows_, Layout::row_bytes(shape_.kv_heads * size));
  values_ = layout_.staged_area(most_rows_, keys_.row_bytes);
  queries_ = layout_.area(most_rows_, Layout::row_bytes(shape_.heads * shape_.query_stride));
  partials_ = layout_.area(std::max<size_t>(most_rows_, kMostSplits) * shape_.heads,
                           (size + 2) * sizeof(float));
  mixed_ = layout_.area(most_rows_, Layout::row_bytes(shape_.heads * size));
}

void AttentionProgram::record_rotations(const Recorder& recorder) const {
  const bool spanning = spec_.norms_span_heads;
  if (spanning) {
    if (query_norm_.weight != nullptr) {
      normalise(recorder, query_norm_, queries_, shape_.heads * shape_.head_size);
    }
    if (key_norm_.weight != nullptr) {
      normalise(recorder, key_norm_, keys_, shape_.kv_heads * shape_.head_size);
    }
    recorder.barrier();
  }
  const auto rotation = [&](const Area& heads, int head_stride, const DeviceNorm& norm) {
    RotateArguments arguments{};
    arguments.count = recorder.row_count();
    arguments.heads = recorder.at(heads);
    arguments.norm = spanning ? 0 : address_of(norm.weight);
    arguments.angles = recorder.at(angles_);
    arguments.stride = heads.stride();
    arguments.head_stride = head_stride;
    arguments.size = shape_.head_size;
    arguments.angle_stride = angles_.stride();
    arguments.pairs = spec_.rope.width() / 2;
    arguments.start = spec_.rope.start();
    arguments.adjacent = spec_.rope.adjacent() ? 1 : 0;
    arguments.epsilon = norm.epsilon;
    arguments.scale = 1;
    return arguments;
  };
  const Kernel kernel{Shader::kRotate, {kv_type_}};
  const Word rows = row_workgroups(recorder.rows());

  RotateArguments queries = rotation(queries_, shape_.query_stride, query_norm_);
  queries.scale = spec_.scale;
  recorder.dispatch(kernel, queries, {static_cast<Word>(shape_.heads), rows});

  RotateArguments keys = rotation(keys_, shape_.head_size, key_norm_);
  keys.values = recorder.at(values_);
  keys.cache = mirror_.address(layer_);
  keys.cells = recorder.at(cells_);
  keys.page_elements = head_elements_ * shape_.kv_heads;
  keys.head_elements = head_elements_;
  recorder.dispatch(kernel, keys, {static_cast<Word>(shape_.kv_heads), rows});
}

void AttentionProgram::record_attention(const Recorder& recorder) const {
  const Word heads = shape_.heads;
  const Word kv_heads = shape_.kv_heads;
  const Word size = shape_.head_size;
  const Word head_stride = shape_.query_stride;
  const Word splits = splits_for(recorder.rows());
  const AttendArguments attend{
      .count = recorder.task_count(),
      .tasks = recorder.at(tasks_),
      .table = recorder.at(table_),
      .queries = recorder.at(queries_),
      .cache = mirror_.address(layer_),
      .partials = recorder.at(partials_),
      .query_stride = queries_.stride(),
      .head_stride = head_stride,
      .heads = heads,
      .group_size = heads / kv_heads,
      .window = static_cast<Word>(shape_.window),
      .page_elements = head_elements_ * kv_heads,
      .head_elements = head_elements_,
  };
  recorder.dispatch({Shader::kAttend, {kv_type_, size}}, attend,
                    {most_tasks(shape_, static_cast<int>(recorder.rows())), kv_heads, splits});
  recorder.barrier();
  const MergeArguments merge{
      .count = recorder.row_count(),
      .partials = recorder.at(partials_),
      .sinks = address_of(sinks_),
      .gates = head_stride > size ? recorder.at(queries_.from_column(size)) : 0,
      .outputs = recorder.at(mixed_),
      .splits = splits,
      .size = size,
      .gate_stride = queries_.stride(),
      .gate_head_stride = head_stride,
      .output_stride = mixed_.stride(),
  };
  recorder.dispatch({Shader::kMerge}, merge, {heads, row_workgroups(recorder.rows())});
}

void AttentionProgram::record(DeviceContext& context) {
  context_ = &context;
  projections_only_.record(context);
  command_buffers_.record(context, most_rows_, sizes_, [&](const Recorder& recorder) {
    recorder.send(angles_, recorder.rows());
    recorder.send(cells_, recorder.rows());
    recorder.send(tasks_, most_tasks(shape_, static_cast<int>(recorder.rows())));
    // One sequence lists no page twice.
    recorder.send(table_, std::min(mirror_.most_entries(), mirror_.slots() * recorder.rows()));
    io_.record_entry(recorder);
    project(recorder, query_, io_.input(), queries_);
    project(recorder, key_, io_.input(), keys_);
    project(recorder, value_, io_.input(), values_);
    recorder.barrier();
    record_rotations(recorder);
    recorder.barrier();
    recorder.fetch(keys_);
    recorder.fetch(values_);
    record_attention(recorder);
    recorder.barrier();
    project(recorder, output_, mixed_, io_.output());
    io_.record_exit(recorder);
  });
}

void AttentionProgram::put_tasks(const Batch& batch) const {
  const std::span<const Word> table = mirror_.table();
  std::copy(table.begin(), table.end(), context_->items<Word>(table_));
  Word* cells = context_->items<Word>(cells_);
  Task* tasks = context_->items<Task>(tasks_);
  Word count = 0;
  for (size_t index = 0; index < batch.segments.size(); ++index) {
    const Segment& segment = batch.segments[index];
    const int start = mirror_.spans()[index].first_entry - mirror_.spans()[index].first_page;
    for (int i = 0; i < segment.rows; ++i) {
      const int position = segment.first_position + i;
      cells[segment.first_row + i] =
          table[start + position / kPageTokens] * kPageTokens + position % kPageTokens;
    }
    const Word queries = segment.rows * (shape_.heads / shape_.kv_heads);
    for (Word first = 0; first < queries; first += kTaskQueries) {
      tasks[count++] = {static_cast<Word>(segment.first_row),
                        static_cast<Word>(segment.first_position), first,
                        std::min(kTaskQueries, queries - first), static_cast<Word>(start)};
    }
  }
  context_->items<Counts>(Layout::kCounts)->tasks = count;
}

bool AttentionProgram::run(const Compute& compute, const Batch& batch, const Workspace& workspace) {
  const int rows = batch.rows();
  const moe_device_kind kind = context_->stream().device().hardware().info.kind;
  const bool wanted = covers(sizes_, rows) && ends_in_time(shape_, batch, kind);
  bool fits = false;
  context_->attempt([&] { fits = mirror_.prepare(batch, layer_, wanted); });
  if (!fits) return projections_only_.run(compute, batch, workspace);

  return context_->begin({static_cast<Word>(rows)}, [&] {
    io_.put_input(*context_, compute, rows, workspace);
    context_->put(compute, spec_.rope.table(), rows, spec_.rope.width(), angles_);
    put_tasks(batch);
    context_->stream().submit(command_buffers_.for_rows(rows));
    context_->wait(compute);
    const Rows keys = context_->rows(keys_);
    const Rows values = context_->rows(values_);
    compute.pool.for_rows(
        rows, [&](int row) { spec_.cache.store(batch.places[row], keys[row], values[row]); });
    context_->get(compute, io_.output(), rows, workspace.output);
    context_->counters().attention_tokens += rows;
  });
}

}  // namespace moe::vulkan
