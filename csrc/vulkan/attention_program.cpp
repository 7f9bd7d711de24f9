#include "vulkan/attention_program.h"

#include <string_view>

#include "vulkan/connection_program.h"

namespace moe::vulkan {
namespace {

using kernels::kPageTokens;

// For a small batch, positions are split among workgroups, so that even one token fills a device.
constexpr Word kMostSplits = 64;
constexpr size_t kMostEntries = 1 << 14;
constexpr size_t kMostStreamedPages = 64;
// Mesa's software driver silently ends a shader's loops after 65535 turns.
constexpr int kMostPagesOfASplit = 512;

Word kv_type_of(std::string_view name) {
  if (name == "f32") return kKvFloat32;
  if (name == "f16") return kKvFloat16;
  if (name == "bf16") return kKvBfloat16;
  if (name == "q8") return kKvQ8;
  throw DeviceError("no shader reads a cache of " + std::string(name));
}

Kernel kernel_of(Shader shader, const AttentionSpec& spec) {
  return {shader,
          {kv_type_of(spec.kv.name), static_cast<Word>(spec.key_size),
           static_cast<Word>(spec.value_size), spec.is_latent ? 1U : 0U}};
}

Word splits_for(const Batch& batch, int window) {
  int pages = 0;
  for (const Segment& segment : batch.segments) {
    pages = std::max(pages, end_page(segment) - first_seen_page(segment, window));
  }
  return std::clamp<Word>(kMostSplits / batch.rows(), 1,
                          parts_of(pages, kChunkPositions / kPageTokens));
}

}  // namespace

AttentionProgram::AttentionProgram(MixerAreas& areas, AttentionSpec spec, KvMirror& mirror,
                                   double piece_operations)
    : spec_(std::move(spec)),
      mirror_(mirror),
      layer_(mirror.add(spec_.page_offset, spec_.page_bytes, spec_.window)),
      piece_operations_(piece_operations),
      rotate_(areas.layout().compile(kernel_of(Shader::rotate, spec_))),
      attend_(areas.layout().compile(kernel_of(Shader::attend, spec_))),
      sinks_(areas.layout().weights().add(spec_.sinks, spec_.heads)),
      moves_(areas, spec_.moves),
      queries_(areas.of(spec_.queries).floats),
      keys_(areas.layout().pin(areas.of(spec_.keys).floats)),
      mixed_(areas.of(spec_.mixed)) {
  Layout& layout = areas.layout();
  const size_t rows = layout.step_tokens();
  const bool spanning = spec_.norms_span_heads;
  query_norm_ =
      layout.weights().add(spec_.query_norm, (spanning ? spec_.heads : 1) * spec_.key_size);
  key_norm_ =
      layout.weights().add(spec_.key_norm, (spanning ? spec_.kv_heads : 1) * spec_.value_size);
  if (!spec_.is_latent) {
    values_ = layout.pin(spec_.values != nullptr ? areas.of(*spec_.values).floats
                                                 : layout.area(rows, keys_.row_bytes));
  }
  angles_ = layout.pin(layout.floats(rows, spec_.rope.width()));
  cells_ = layout.pin(layout.area(rows, sizeof(Cell)));
  partials_ = layout.area(std::max<size_t>(rows, kMostSplits) * spec_.heads,
                          (spec_.value_size + 2) * sizeof(float));
  // Each row may be a sequence of its own.
  table_offset_ = aligned(rows * parts_of(group_size(), kTaskQueries) * sizeof(Task));
  pages_offset_ = table_offset_ + kMostEntries * sizeof(Address);
  pieces_ = layout.area(2, aligned(pages_offset_ + kMostStreamedPages * spec_.page_bytes));
  layout.pin(pages_offset_);
}

void AttentionProgram::send_positions(const Run& run) const {
  Recorder& recorder = run.recorder;
  if (spec_.rope.width() > 0) run.send(spec_.rope.table(), angles_);
  Cell* cells = recorder.send(recorder.pointer(cells_), run.bytes(cells_)).as<Cell>();
  for (size_t index = 0; index < run.batch().segments.size(); ++index) {
    const Segment& segment = run.batch().segments[index];
    for (int row = 0; row < segment.rows; ++row) {
      const int position = segment.first_position + row;
      *cells++ = {mirror_.address(layer_, index, position / kPageTokens),
                  static_cast<Word>(position % kPageTokens), 0};
    }
  }
}

void AttentionProgram::rotate(const Run& run) const {
  Recorder& recorder = run.recorder;
  Area raw_values = spec_.values != nullptr ? values_ : keys_;
  if (spec_.norms_span_heads) {
    if (spec_.values == nullptr) {  // they are the keys before this norm
      add_scaled(run, values_, 0, &keys_, 1);
      raw_values = values_;
      recorder.barrier();
    }
    const auto span_heads = [&](const DeviceNorm& norm, const Area& area, int heads) {
      if (norm.weight == nullptr) return;
      normalise(recorder, run.rows, norm, area, {area}, {heads * spec_.key_size});
    };
    span_heads(query_norm_, queries_, spec_.heads);
    span_heads(key_norm_, keys_, spec_.kv_heads);
    recorder.barrier();
  }
  const auto rotation = [&](const Area& heads, int head_stride, const DeviceNorm& norm) {
    RotateArguments arguments{};
    arguments.heads = recorder.at(heads);
    arguments.angles = recorder.at(angles_);
    arguments.stride = heads.stride();
    arguments.head_stride = head_stride;
    if (norm.weight != nullptr && !spec_.norms_span_heads) {
      arguments.norm = address_of(norm.weight);
      arguments.norm_width = spec_.value_size;
      arguments.epsilon = norm.epsilon;
    }
    arguments.angle_stride = angles_.stride();
    arguments.pairs = spec_.rope.width() / 2;
    arguments.start = spec_.rope_start;
    arguments.adjacent = spec_.rope.adjacent() ? 1 : 0;
    return arguments;
  };

  RotateArguments queries = rotation(queries_, spec_.query_stride, query_norm_);
  queries.scale = spec_.scale;
  recorder.dispatch(rotate_, queries, {static_cast<Word>(spec_.heads), run.rows});

  RotateArguments keys = rotation(keys_, spec_.key_size, key_norm_);
  keys.scale = 1;
  keys.cells = recorder.at(cells_);
  keys.raw_values = recorder.at(raw_values);
  keys.values = recorder.at(values_);
  keys.head_bytes = head_bytes();
  keys.value_epsilon = spec_.value_norm ? spec_.value_norm->epsilon : -1;
  recorder.dispatch(rotate_, keys, {static_cast<Word>(spec_.kv_heads), run.rows});
}

void AttentionProgram::store_on_host(const Run& run) const {
  run.recorder.make_room({run.bytes(keys_), run.bytes(values_)});
  const Rows keys = run.fetch(keys_);
  const Rows values = spec_.is_latent ? keys : run.fetch(values_);
  run.recorder.then([this, &run, keys, values] {
    run.pool().for_rows(run.batch().rows(), [&](int row) {
      spec_.store(run.batch().places[row], keys[row], values[row]);
    });
    run.context.counters().attention_tokens += run.rows;
  });
}

bool AttentionProgram::cut_piece(const Batch& batch, Word splits, Cursor& cursor) {
  tasks_.clear();
  table_.clear();
  streamed_.clear();
  double operations = 0;
  for (; cursor.segment < batch.segments.size(); cursor = {cursor.segment + 1}) {
    const Segment& segment = batch.segments[cursor.segment];
    const int first_seen = first_seen_page(segment, spec_.window);
    const int first = cursor.page = std::max(cursor.page, first_seen);
    const int end =
        std::min<int>(end_page(segment), first + kMostPagesOfASplit * static_cast<int>(splits));
    const auto first_entry = static_cast<Word>(table_.size());
    for (; cursor.page < end && table_.size() < kMostEntries; ++cursor.page) {
      // Only the rows from this page on can see it.
      const int rows =
          std::min(segment.rows, segment.first_position + segment.rows - cursor.page * kPageTokens);
      operations += 2.0 * rows * kPageTokens * spec_.heads * (spec_.key_size + spec_.value_size);
      if (operations > piece_operations_ && !table_.empty()) break;
      const Address page = mirror_.address(layer_, cursor.segment, cursor.page);
      if (page == 0) {
        if (streamed_.size() == kMostStreamedPages) break;
        const uint8_t* bytes = segment.sequence->pages(spec_.window > 0)[cursor.page];
        streamed_.push_back({table_.size(), bytes + spec_.page_offset});
      }
      table_.push_back(page);
    }
    const Word queries = cursor.page > first ? segment.rows * group_size() : 0;
    for (Word query = 0; query < queries; query += kTaskQueries) {
      tasks_.push_back({static_cast<Word>(segment.first_row),
                        static_cast<Word>(segment.first_position), query,
                        std::min(kTaskQueries, queries - query), static_cast<Word>(first),
                        static_cast<Word>(cursor.page), first_entry, first > first_seen ? 1U : 0U});
    }
    if (cursor.page < end_page(segment)) return true;
  }
  return false;
}

void AttentionProgram::attend(const Run& run, Word splits, DevicePointer piece) const {
  constexpr size_t kMostTasks = 1 << 15;  // well within any device's grid
  for (size_t first = 0; first < tasks_.size(); first += kMostTasks) {
    const AttendArguments arguments{
        .tasks = piece.address() + first * sizeof(Task),
        .table = piece.address() + table_offset_,
        .queries = run.recorder.at(queries_),
        .partials = run.recorder.at(partials_),
        .query_stride = queries_.stride(),
        .head_stride = static_cast<Word>(spec_.query_stride),
        .heads = static_cast<Word>(spec_.heads),
        .group_size = group_size(),
        .window = static_cast<Word>(spec_.window),
        .head_bytes = head_bytes(),
    };
    const auto count = static_cast<Word>(std::min(kMostTasks, tasks_.size() - first));
    run.recorder.dispatch(attend_, arguments, {count, static_cast<Word>(spec_.kv_heads), splits});
  }
}

// The first piece has been cut.
void AttentionProgram::attend_in_pieces(const Run& run, Word splits, Cursor cursor, bool has_more) {
  run.recorder.finish();  // so that the host's pages have the new positions
  Uploader& uploader = run.context.uploader();
  Feed feed(run.recorder, uploader, pieces_);
  for (;; has_more = cut_piece(run.batch(), splits, cursor)) {
    const DevicePointer piece = feed.place();
    const DevicePointer pages = piece + pages_offset_;
    for (size_t index = 0; index < streamed_.size(); ++index) {
      table_[streamed_[index].entry] = pages.address() + index * spec_.page_bytes;
    }
    uploader.write(piece, tasks_.data(), tasks_.size() * sizeof(Task));
    uploader.write(piece + table_offset_, table_.data(), table_.size() * sizeof(Address));
    const auto fill = [&](size_t index, uint8_t* page) {
      std::copy_n(streamed_[index].bytes, spec_.page_bytes, page);
    };
    uploader.write(pages, streamed_.size(), spec_.page_bytes, fill, &run.pool());
    feed.deliver([&] { attend(run, splits, piece); });
    if (!has_more) return;
  }
}

void AttentionProgram::merge(const Run& run, Word splits) const {
  const bool is_gated = spec_.query_stride > spec_.key_size;
  const MergeArguments arguments{
      .target = run.recorder.target(mixed_),
      .partials = run.recorder.at(partials_),
      .sinks = address_of(sinks_),
      .gates = is_gated ? run.recorder.at(queries_.from_column(spec_.key_size)) : 0,
      .heads = static_cast<Word>(spec_.heads),
      .splits = splits,
      .size = static_cast<Word>(spec_.value_size),
      .head_stride = static_cast<Word>(spec_.key_size),
      .gate_stride = queries_.stride(),
      .gate_head_stride = static_cast<Word>(spec_.query_stride),
  };
  run.recorder.dispatch({Shader::merge}, arguments, quad_grid(mixed_.floats.width(), run.rows));
}

void AttentionProgram::record(const Run& run) {
  Recorder& recorder = run.recorder;
  mirror_.prepare(run.batch(), layer_, run.context.uploader());
  const Word splits = splits_for(run.batch(), spec_.window);
  Cursor cursor;
  const bool has_more = cut_piece(run.batch(), splits, cursor);
  const bool is_whole = !has_more && streamed_.empty();
  const DevicePointer piece = recorder.pointer(pieces_);
  send_positions(run);
  if (is_whole) {
    recorder.send(piece, std::span<const Task>(tasks_));
    recorder.send(piece + table_offset_, std::span<const Address>(table_));
  }
  recorder.barrier();
  moves_.record(run);
  rotate(run);
  recorder.barrier();
  store_on_host(run);
  if (is_whole) {
    attend(run, splits, piece);
  } else {
    attend_in_pieces(run, splits, cursor, has_more);
  }
  recorder.barrier();
  merge(run, splits);
}

}  // namespace moe::vulkan
