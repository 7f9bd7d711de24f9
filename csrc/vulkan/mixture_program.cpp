#include "vulkan/mixture_program.h"

#include <bit>

namespace moe::vulkan {

MixtureProgram::MixtureProgram(Requirements& requirements, Mixture& mixture, const SlotLayout* slot,
                               const ExpertTier* tier, Sizes sizes)
    : mixture_(mixture),
      tier_(tier),
      sizes_(sizes),
      most_rows_(requirements.limits.step_tokens),
      top_k_(mixture.top_k()),
      width_(requirements.limits.hidden_size),
      layout_(requirements),
      input_(layout_.staged_area(most_rows_, Layout::row_bytes(width_))),
      output_(layout_.staged_area(most_rows_, input_.row_bytes)),
      first_slots_(mixture.layer().count) {
  Weights& weights = requirements.weights;
  if (sizes.experts != 0) {
    const size_t slots = static_cast<size_t>(most_rows_) * top_k_;
    const FeedForward shapes = slot->shapes();
    routed_.emplace(Routed{
        *slot, shapes.gate.weight != nullptr ? weights.encoding_of(slot->gate.shape) : Encoding{},
        shapes.up.weight != nullptr ? weights.encoding_of(slot->up.shape) : Encoding{},
        weights.encoding_of(slot->down.shape), layout_.staged_area(slots, sizeof(Tile)),
        layout_.staged_area(most_rows_, top_k_ * sizeof(Word)),
        layout_.staged_area(most_rows_, top_k_ * sizeof(Term)),
        Hidden(layout_, slots, shapes, mixture.gating()), layout_.area(slots, input_.row_bytes)});
  }
  if (sizes.shared != 0) {
    const DenseFeedForward& block = mixture.shared().value();
    shared_.emplace(
        Shared{FeedForwardStages(requirements, layout_, block.weights(), block.gating()),
               weights.add(mixture.shared_gate()), layout_.area(most_rows_, Layout::row_bytes(1)),
               layout_.area(most_rows_, input_.row_bytes)});
  }
}

// Large tiles pay only when an Expert usually has more tokens than a small one holds.
MatmulKernel MixtureProgram::matmul_kernel_for(Word recorded_rows) const {
  const bool sparse = recorded_rows * top_k_ <= 4 * first_slots_.size();
  return MatmulKernel::suited_to(sparse ? std::min<Word>(recorded_rows, MOE_MOST_FEW_ROWS)
                                        : recorded_rows);
}

Word MixtureProgram::most_tiles(Word recorded_rows) const {
  const Word slots = recorded_rows * top_k_;
  return std::min<Word>(slots,
                        slots / matmul_kernel_for(recorded_rows).tokens + first_slots_.size());
}

void MixtureProgram::record_product(const Recorder& recorder, const SlotLayout::Part& part,
                                    const Encoding& encoding, const Area& input,
                                    const Area& output) const {
  if (part.shape.format == nullptr) return;
  ProductArguments arguments{};
  arguments.count = recorder.task_count();
  arguments.weights = part.offset;
  arguments.bias = part.bias_offset;
  arguments.tiles = recorder.at(routed_->tiles);
  if (&part != &routed_->slot.down) arguments.gather = recorder.at(routed_->gather);
  matmul_kernel_for(recorder.rows())
      .dispatch(recorder, encoding, input, output, arguments,
                {static_cast<Word>(encoding.groups), most_tiles(recorder.rows())});
}

void MixtureProgram::record_sum(const Recorder& recorder, bool routed, bool shared) const {
  CombineArguments arguments{};
  arguments.count = recorder.row_count();
  arguments.outputs = recorder.at(output_);
  arguments.stride = output_.stride();
  arguments.width = kernels::padded(width_);
  if (routed) {
    arguments.terms = recorder.at(routed_->terms);
    arguments.slots = recorder.at(routed_->outputs);
    arguments.top_k = top_k_;
  }
  if (shared) {
    arguments.shared_outputs = recorder.at(shared_->outputs);
    if (shared_->gate.weight != nullptr) arguments.shared_gates = recorder.at(shared_->gates);
    arguments.gate_stride = shared_->gates.stride();
  }
  recorder.dispatch({Shader::kCombine}, arguments,
                    {parts_of(arguments.width, kWideGroup), row_workgroups(recorder.rows())});
}

void MixtureProgram::record_all(const Recorder& recorder) const {
  const Word rows = recorder.rows();
  const bool routed = covers(sizes_.experts, static_cast<int>(rows));
  const bool shared = covers(sizes_.shared, static_cast<int>(rows));
  recorder.send(Layout::kCounts, 1);
  recorder.send(input_, rows);
  if (routed) {
    recorder.send(routed_->tiles, most_tiles(rows));
    recorder.send(routed_->gather, rows);
    recorder.send(routed_->terms, rows);
  }
  recorder.barrier();
  if (routed) {
    record_product(recorder, routed_->slot.gate, routed_->gate, input_, routed_->hidden.gates());
    record_product(recorder, routed_->slot.up, routed_->up, input_, routed_->hidden.ups());
  }
  if (shared) {
    shared_->stages.widen(recorder, input_);
    project(recorder, shared_->gate, input_, shared_->gates);
  }
  recorder.barrier();
  if (routed) routed_->hidden.activate(recorder, recorder.slot_count(), rows * top_k_);
  if (shared) shared_->stages.activate(recorder);
  recorder.barrier();
  if (routed) {
    record_product(recorder, routed_->slot.down, routed_->down, routed_->hidden.activated(),
                   routed_->outputs);
  }
  if (shared) shared_->stages.narrow(recorder, shared_->outputs);
  recorder.barrier();
  record_sum(recorder, routed, shared);
  recorder.barrier();
  recorder.fetch(output_);
}

void MixtureProgram::record(DeviceContext& context) {
  context_ = &context;
  command_buffers_.record(context, static_cast<int>(most_rows_), sizes_.shared | sizes_.experts,
                          [&](const Recorder& recorder) { record_all(recorder); });
}

bool MixtureProgram::takes_expert(int key, int rows) const {
  return covers(sizes_.experts, rows) && tier_->address(key) != 0 && context_->works();
}

bool MixtureProgram::takes_shared(int rows) const {
  return covers(sizes_.shared, rows) && context_->works();
}

// The device numbers its own slots, which leave out those of the CPU's Experts.
void MixtureProgram::put_routes(const Routing& routing) {
  const Word tokens =
      matmul_kernel_for(std::min(std::bit_ceil<Word>(routing.rows), most_rows_)).tokens;
  Counts& counts = *context_->items<Counts>(Layout::kCounts);
  Tile* tiles = context_->items<Tile>(routed_->tiles);
  Word* gather = context_->items<Word>(routed_->gather);
  std::fill(first_slots_.begin(), first_slots_.end(), kNoSlot);
  for (const Demand& demand : routing.held) {
    const int expert = demand.key - mixture_.layer().first_key;
    const Selection& selection = routing.selections[expert];
    const Word count = selection.count;
    std::copy_n(selection.gather + selection.first, count, gather + counts.slots);
    for (Word first = 0; first < count; first += tokens) {
      tiles[counts.tasks++] = {tier_->address(demand.key), counts.slots + first,
                               std::min(tokens, count - first)};
    }
    first_slots_[expert] = std::exchange(counts.slots, counts.slots + count);
  }
  std::transform(routing.choices, routing.choices + routing.rows * top_k_,
                 context_->items<Term>(routed_->terms), [&](const Choice& choice) {
                   const Word first = first_slots_[choice.expert];
                   const Word index = choice.slot - routing.selections[choice.expert].first;
                   return Term{first == kNoSlot ? kNoSlot : first + index, choice.weight};
                 });
}

bool MixtureProgram::start(const Compute& compute, const Routing& routing, const Rows& input) {
  return context_->begin({static_cast<Word>(routing.rows)}, [&] {
    context_->put(compute, input, routing.rows, width_, input_);
    if (covers(sizes_.experts, routing.rows)) put_routes(routing);
    context_->stream().submit(command_buffers_.for_rows(routing.rows));
  });
}

bool MixtureProgram::finish(const Compute& compute, const Routing& routing, const Rows& output) {
  return context_->attempt([&] {
    context_->wait(compute);
    const Rows sums = context_->rows(output_);
    compute.pool.for_rows(routing.rows, [&](int row) {
      compute.kernels.add_scaled(output[row], sums[row], 1, width_);
    });
    context_->counters().expert_hits += routing.held.size();
  });
}

}  // namespace moe::vulkan
