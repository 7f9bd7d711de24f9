#include "vulkan/mixture_program.h"

namespace moe::vulkan {
namespace {

// Enough Experts to fill a device with tiles, and few enough that the first is not long in coming.
constexpr size_t kLoadBytes = 32 << 20;

static_assert(sizeof(Pair) == sizeof(Choice) &&
              offsetof(Pair, is_on_device) == offsetof(Choice, slot));

}  // namespace

MixtureProgram::MixtureProgram(Layout layout, const Areas& areas, const Sublayer& sublayer,
                               const Options& options)
    : areas_(areas),
      mixture_(*sublayer.mixture()),
      router_(mixture_.router().spec()),
      options_(options),
      size_(layout.limits().hidden_size),
      linear_(layout.weights().add(router_.linear)),
      choice_bias_(layout.weights().add(router_.choice_bias, router_.experts)),
      expert_scales_(layout.weights().add(router_.expert_scales, router_.experts)),
      router_input_(areas.input) {
  const size_t rows = layout.step_tokens();
  if (const Connection* own = sublayer.router_connection()) {
    router_norm_ = layout.weights().add(own->spec().norm, size_);
    router_input_ = layout.values(rows, size_);
  }
  logits_ = layout.floats(rows, router_.experts);
  if (router_.by_token != nullptr) given_ = layout.pin(layout.area(rows, top_k() * sizeof(Word)));
  pairs_ = layout.pin(layout.area(rows, top_k() * sizeof(Pair)));
  host_sums_ = layout.pin(layout.floats(rows, size_));
  layout.pin(areas.input.floats);
  layout.pin(areas.streams);
  if (options.slot != nullptr) add_routed(layout);
  if (const auto& block = mixture_.shared()) {
    shared_.emplace(Shared{FeedForwardStages(layout, block->weights(), block->gating()),
                           layout.weights().add(mixture_.shared_gate()), layout.floats(rows, 1),
                           layout.floats(rows, size_)});
  }
}

void MixtureProgram::add_routed(Layout& layout) {
  const SlotLayout& slot = *options_.slot;
  const size_t pairs = layout.step_tokens() * top_k();
  const auto encoding = [&](const SlotLayout::Part& part) {
    return part.shape.format != nullptr ? layout.weights().encoding_of(part.shape) : Encoding{};
  };
  const auto load_experts = static_cast<int>(
      std::clamp<size_t>(kLoadBytes / slot.bytes, 1, parts_of(router_.experts, 4)));
  const size_t loads = options_.streamed_tokens > 0 ? 2 : 0;
  routed_.emplace(Routed{
      .gate = encoding(slot.gate),
      .up = encoding(slot.up),
      .down = encoding(slot.down),
      .table = layout.area(1, table_bytes()),
      .counts = layout.area(1, sizeof(Counts)),
      .order = layout.area(pairs, sizeof(Word)),
      .tiles = layout.area(pairs, sizeof(Tile)),
      .outputs = layout.floats(pairs, size_),
      .hidden = Hidden(layout, pairs, slot.shapes(), mixture_.gating()),
      .loads = layout.area(loads, aligned(table_bytes()) + load_experts * slot.bytes),
      .load_experts = load_experts,
  });
  layout.pin(table_bytes());
}

void MixtureProgram::install() noexcept {
  if (options_.tier == nullptr) return;
  mixture_.leave_out([this](int key, int rows) {
    return covers(options_.sizes, rows) && options_.tier->address(key) != 0 && context_->works();
  });
}

// Large tiles pay only when an Expert usually has more tokens than a small one holds.
MatmulKernel MixtureProgram::matmul_kernel_for(Word rows) const {
  const bool sparse = rows * top_k() <= 4U * router_.experts;
  return MatmulKernel::suited_to(sparse ? std::min<Word>(rows, MOE_MOST_FEW_ROWS) : rows);
}

void MixtureProgram::route(const Run& run) const {
  Recorder& recorder = run.recorder;
  if (router_norm_.weight != nullptr) {
    normalise(recorder, run.rows, router_norm_, areas_.streams, router_input_, {size_});
    recorder.barrier();
  }
  project(recorder, run.rows, linear_, router_input_, logits_);
  if (router_.by_token != nullptr) {
    Word* given = recorder.send(recorder.pointer(given_), run.bytes(given_)).as<Word>();
    for (const Place& place : run.batch().places) {
      for (int rank = 0; rank < router_.top_k; ++rank) {
        *given++ = mixture_.router().expert_in_table(place, rank);
      }
    }
  }
  recorder.barrier();
  const RouteArguments arguments{
      .logits = recorder.at(logits_),
      .choice_bias = address_of(choice_bias_),
      .expert_scales = address_of(expert_scales_),
      .given = router_.by_token != nullptr ? recorder.at(given_) : 0,
      .pairs = recorder.at(pairs_),
      .stride = logits_.stride(),
      .top_k = top_k(),
      .groups = static_cast<Word>(router_.groups.count),
      .top_groups = static_cast<Word>(router_.groups.top_k),
      .scored_by = static_cast<Word>(router_.groups.scored_by),
      .renormalise = router_.renormalise ? 1U : 0U,
      .scale = router_.scale,
  };
  recorder.dispatch(
      {Shader::route, {static_cast<Word>(router_.experts), static_cast<Word>(router_.scoring)}},
      arguments, {1, run.rows});
  recorder.barrier();
}

int MixtureProgram::send_table(const Run& run) const {
  if (options_.tier == nullptr) return 0;
  auto* table =
      run.recorder.send(run.recorder.pointer(routed_->table), table_bytes()).as<Address>();
  int held = 0;
  for (int expert = 0; expert < router_.experts; ++expert) {
    const Address address = options_.tier->address(mixture_.layer().first_key + expert);
    table[expert] = address;
    held += address != 0 ? 1 : 0;
  }
  return held;
}

void MixtureProgram::sort(const Run& run, Address table) const {
  Recorder& recorder = run.recorder;
  const SortArguments arguments{
      .experts = table,
      .pairs = recorder.at(pairs_),
      .order = recorder.at(routed_->order),
      .tiles = recorder.at(routed_->tiles),
      .counts = recorder.at(routed_->counts),
      .pair_count = run.rows * top_k(),
      .tile_tokens = matmul_kernel_for(run.rows).tokens,
  };
  recorder.dispatch({Shader::sort, {static_cast<Word>(router_.experts)}}, arguments, {1});
  recorder.barrier();
}

void MixtureProgram::run_experts(const Run& run, Word pairs, Word experts, bool with_shared) const {
  Recorder& recorder = run.recorder;
  const MatmulKernel matmul = matmul_kernel_for(run.rows);
  const auto product = [&](const SlotLayout::Part& part, const Encoding& encoding,
                           const Values& input, const Area& output) {
    if (part.shape.format == nullptr) return;
    ProductArguments arguments{};
    arguments.weights = part.offset;
    arguments.bias = part.bias_offset;
    arguments.counts = recorder.at(routed_->counts);
    arguments.tiles = recorder.at(routed_->tiles);
    arguments.order = recorder.at(routed_->order);
    arguments.top_k = &part != &options_.slot->down ? top_k() : 0;
    const Word tiles = std::min(pairs, pairs / matmul.tokens + experts);
    matmul.dispatch(recorder, encoding, input, output, arguments,
                    {static_cast<Word>(encoding.groups), tiles});
  };
  if (experts > 0) {
    product(options_.slot->gate, routed_->gate, areas_.input, routed_->hidden.gates());
    product(options_.slot->up, routed_->up, areas_.input, routed_->hidden.ups());
  }
  if (with_shared) {
    shared_->stages.widen(recorder, run.rows, areas_.input);
    project(recorder, run.rows, shared_->gate, areas_.input, shared_->gates);
  }
  recorder.barrier();
  if (experts > 0) routed_->hidden.activate(recorder, pairs, recorder.at(routed_->counts));
  if (with_shared) shared_->stages.activate(recorder, run.rows);
  recorder.barrier();
  if (experts > 0) {
    product(options_.slot->down, routed_->down, routed_->hidden.activated(), routed_->outputs);
  }
  if (with_shared) shared_->stages.narrow(recorder, run.rows, shared_->outputs);
}

void MixtureProgram::combine(const Run& run, bool with_host) const {
  Recorder& recorder = run.recorder;
  CombineArguments arguments{};
  arguments.pairs = recorder.at(pairs_);
  arguments.outputs = recorder.at(areas_.output);
  arguments.top_k = top_k();
  arguments.stride = areas_.output.stride();
  arguments.width = areas_.output.width();
  if (routed_) arguments.pair_outputs = recorder.at(routed_->outputs);
  if (with_host) arguments.host_sums = recorder.at(host_sums_);
  if (shared_) {
    arguments.shared_outputs = recorder.at(shared_->outputs);
  }
  if (shared_ && shared_->gate.weight != nullptr) {
    arguments.shared_gates = recorder.at(shared_->gates);
    arguments.gate_stride = shared_->gates.stride();
  }
  recorder.barrier();
  recorder.dispatch({Shader::combine}, arguments, quad_grid(size_, run.rows));
}

void MixtureProgram::adopt(const Run& run, const Choice* choices) const {
  // The host indexes by them, and must not pay for a faulty driver with its own memory.
  if (std::any_of(choices, choices + run.rows * top_k(), [&](const Choice& choice) {
        return choice.expert < 0 || choice.expert >= router_.experts;
      })) {
    throw DeviceError("the device chose an Expert that the model does not have");
  }
  run.context.counters().expert_hits += mixture_.adopt(run.batch().rows(), choices);
}

void MixtureProgram::answer(const Run& run, const Exchange& exchange, Mixture::Takes takes) const {
  const Compute& compute = run.offer.compute;
  Workspace workspace = run.offer.workspace;
  workspace.residual.streams = exchange.streams;
  if (run.offer.look_ahead != nullptr) (*run.offer.look_ahead)(options_.stage, workspace);
  adopt(run, exchange.choices);
  const Activations& input = workspace.input;
  const bool quantizes = mixture_.wants_quantized_input();
  compute.pool.for_rows(run.batch().rows(), [&](int row) {
    std::copy_n(exchange.input[row], kernels::padded(size_), input.floats[row]);
    if (quantizes) compute.kernels.quantize(input.floats[row], size_, input.quantized(row));
  });
  mixture_.run_rest(compute, run.batch(), input, takes, workspace.output);
  copy_rows(compute.pool, run.rows, size_, workspace.output, exchange.sums);
}

void MixtureProgram::stream(const Run& run, const Exchange& exchange) const {
  Uploader& uploader = run.context.uploader();
  const SlotLayout& slot = *options_.slot;
  Feed feed(run.recorder, uploader, routed_->loads);
  std::vector<Address> table(router_.experts);
  Word experts = 0;
  Word pairs = 0;
  const auto deliver = [&] {
    const DevicePointer load = feed.place();
    uploader.write(load, table.data(), table_bytes());
    feed.deliver([&] {
      sort(run, load.address());
      // A table of choices may give a token the same Expert twice.
      run_experts(run, router_.by_token != nullptr ? run.rows * top_k() : pairs, experts, false);
    });
    run.context.counters().expert_uploads += experts;
    run.context.counters().expert_upload_bytes += experts * slot.bytes;
    std::fill(table.begin(), table.end(), 0);
    experts = pairs = 0;
  };
  const auto takes = [&](const Expert& expert, int tokens) {
    if (tokens < options_.streamed_tokens) return false;
    const DevicePointer place = feed.place() + aligned(table_bytes()) + experts * slot.bytes;
    slot.upload(*expert.weights, uploader, place, &run.pool());
    table[expert.key - mixture_.layer().first_key] = place.address();
    pairs += tokens;
    if (static_cast<int>(++experts) == routed_->load_experts) deliver();
    return true;
  };
  answer(run, exchange, takes);
  if (experts > 0) deliver();
}

void MixtureProgram::record(const Run& run) {
  Recorder& recorder = run.recorder;
  const int held = send_table(run);
  route(run);
  if (held > 0) sort(run, recorder.at(routed_->table));
  const bool with_host = held < router_.experts;
  const bool looks_ahead = run.offer.look_ahead != nullptr;
  if (with_host) {
    recorder.make_room({run.bytes(pairs_), run.bytes(areas_.input.floats), run.bytes(host_sums_),
                        looks_ahead ? run.bytes(areas_.streams) : 0});
  }
  const auto* choices = recorder.fetch(recorder.pointer(pairs_), run.bytes(pairs_)).as<Choice>();
  if (!with_host) {
    recorder.then([this, &run, choices] { adopt(run, choices); });
    run_experts(run, run.rows * top_k(), held, shared_.has_value());
    return combine(run, false);
  }

  const Staged sums = recorder.stage(run.bytes(host_sums_));
  const Exchange exchange{choices, run.fetch(areas_.input.floats),
                          looks_ahead ? run.fetch(areas_.streams) : Rows{},
                          sums.as_rows_of(host_sums_)};
  const uint64_t routed = recorder.mark();
  run_experts(run, run.rows * top_k(), held, shared_.has_value());
  if (routed_ && options_.streamed_tokens > 0 && run.rows > MOE_MOST_FEW_ROWS &&
      static_cast<int>(run.rows) >= options_.streamed_tokens) {
    recorder.submit();
    recorder.wait(routed);
    stream(run, exchange);
  } else {
    recorder.hand_over(routed, [this, &run, exchange] {
      answer(run, exchange, [](const Expert& /*expert*/, int /*tokens*/) { return false; });
    });
  }
  recorder.copy(sums, recorder.pointer(host_sums_));
  combine(run, true);
}

}  // namespace moe::vulkan
