#include "vulkan/program_set.h"

#include "layers/operations/finite.h"
#include "vulkan/attention_program.h"
#include "vulkan/mixture_program.h"
#include "vulkan/recurrence_program.h"

namespace moe::vulkan {
namespace {

// Without a wait to force it, a submission goes after about five layers of few rows, and after each
// layer of many, which a driver could otherwise take for a hang.
constexpr int kFewRowDispatches = 128;
constexpr int kManyRowDispatches = 12;

class FeedForwardProgram final : public BlockProgram {
 public:
  FeedForwardProgram(Layout layout, const Areas& areas, const DenseFeedForward& block)
      : areas_(areas), stages_(layout, block.weights(), block.gating()) {}

  void record(const Run& run) override {
    stages_.widen(run.recorder, run.rows, areas_.input);
    run.recorder.barrier();
    stages_.activate(run.recorder, run.rows);
    run.recorder.barrier();
    stages_.narrow(run.recorder, run.rows, areas_.output);
  }

 private:
  const Areas& areas_;
  FeedForwardStages stages_;
};

// A draft's row does not count, since its step turns it down.
bool is_sound(const Offer& offer, const Rows& streams, int width) {
  std::atomic<bool> sound = true;
  for (const Segment& segment : offer.batch.segments) {
    if (!offer.batch.supervisor->wants(segment)) continue;
    offer.compute.pool.for_rows(segment.rows - segment.drafts, [&](int row) {
      const float* values = streams[segment.first_row + row];
      if (!is_finite_row(offer.compute.kernels, values, width)) sound = false;
    });
  }
  return sound;
}

}  // namespace

ProgramSet::ProgramSet(Network& network, const ExpertCatalog& catalog,
                       const moe_device_share& share, int share_number, ExpertTier* tier)
    : network_(network),
      catalog_(catalog),
      share_(share),
      share_number_(share_number),
      tier_(tier),
      requirements_{network.limits()},
      layout_(requirements_),
      areas_(layout_),
      mirrors_{KvMirror(share.pages), KvMirror(share.window_pages)} {
  require(share.first_layer >= 0 && share.layers >= 0 &&
              share.layers <= network.layers() - share.first_layer,
          "a device's share has layers that the model does not");
  require(std::min({share.pages, share.window_pages, share.snapshots}) >= 0 &&
              std::max({share.pages, share.window_pages, share.snapshots}) <= MOE_MOST_DEVICE_PAGES,
          "a device's share has too many pages");
  // Pinned memory holds what one layer passes, or the head, and the residual both ways.
  size_t most_pinned = 0;
  for (int layer = share.first_layer; layer < share.first_layer + share.layers; ++layer) {
    for (size_t index = network.first_stage_of(layer); index < network.first_stage_of(layer + 1);
         ++index) {
      add_stage(index);
    }
    most_pinned = std::max(most_pinned, std::exchange(requirements_.pinned_bytes, 0));
  }
  if (share.head != 0) add_head();
  requirements_.pinned_bytes = std::max(most_pinned, requirements_.pinned_bytes);
  layout_.pin(areas_.streams);
  layout_.pin(areas_.streams);
}

void ProgramSet::add_stage(size_t index) {
  const Stage& stage = network_.stage(index);
  for (const Sublayer& sublayer : stage.sublayers()) {
    if (sublayer.connection() == nullptr && stage.gain() == nullptr) return;
    if (sublayer.mixture() != nullptr && !MixtureProgram::can_run(*sublayer.mixture())) {
      needs_.left_parts |= MOE_PART_EXPERTS;
      return;
    }
  }
  stages_.try_emplace(index, layout_, areas_, stage,
                      [&](const Layout& layout, const Sublayer& sublayer) {
                        return make_block(layout, sublayer, index);
                      });
}

std::unique_ptr<BlockProgram> ProgramSet::make_block(const Layout& layout, const Sublayer& sublayer,
                                                     size_t stage) {
  if (sublayer.mixture() != nullptr) return make_mixture(layout, sublayer, stage);
  if (auto* mixer = dynamic_cast<Mixer*>(&sublayer.block())) {
    needs_.parts |= MOE_PART_PROJECTIONS;
    const auto make = [&](MixerAreas& areas) { return make_mix(areas, *mixer); };
    return std::make_unique<MixerProgram>(layout, areas_, *mixer, make);
  }
  needs_.parts |= MOE_PART_FEED_FORWARD;
  return std::make_unique<FeedForwardProgram>(
      layout, areas_, dynamic_cast<const DenseFeedForward&>(sublayer.block()));
}

std::unique_ptr<BlockProgram> ProgramSet::make_mix(MixerAreas& areas, const Mixer& mixer) {
  if (auto spec = mixer.as_recurrence()) {
    if (!RecurrenceProgram::can_run(*spec)) {
      needs_.left_parts |= MOE_PART_RECURRENCE;
      return nullptr;
    }
    require(share_.snapshots >= 2, "a device needs room for two snapshots");
    auto program = std::make_unique<RecurrenceProgram>(areas, std::move(*spec), share_.snapshots);
    needs_.parts |= MOE_PART_RECURRENCE;
    needs_.snapshot_bytes += program->snapshot_bytes();
    return program;
  }
  auto spec = mixer.as_attention();
  if (!spec || !AttentionProgram::can_run(*spec)) {
    needs_.left_parts |= MOE_PART_ATTENTION;
    return nullptr;
  }
  KvMirror& mirror = mirrors_[spec->window > 0 ? 1 : 0];
  require(mirror.slots() >= 1, "a device needs room for a KV page");
  needs_.parts |= MOE_PART_ATTENTION;
  needs_.page_bytes += spec->page_bytes;
  needs_.window = spec->window;
  return std::make_unique<AttentionProgram>(areas, std::move(*spec), mirror,
                                            share_.piece_operations);
}

std::unique_ptr<BlockProgram> ProgramSet::make_mixture(const Layout& layout,
                                                       const Sublayer& sublayer, size_t stage) {
  const Mixture& mixture = *sublayer.mixture();
  const ExpertLayer& layer = mixture.layer();
  if (mixture.shared()) needs_.parts |= MOE_PART_FEED_FORWARD;
  MixtureProgram::Options options{stage, nullptr, nullptr, share_.sizes, share_.streamed_tokens};
  const std::optional<SlotLayout> slot = SlotLayout::of(catalog_, layer);
  if (slot && !mixture.has_latent()) {
    options.slot = &slot_layouts_.emplace_back(*slot);
    if (tier_ != nullptr && tier_->add(share_number_, layer, *options.slot)) options.tier = tier_;
    needs_.parts |= MOE_PART_EXPERTS;
    needs_.slot_bytes = slot->bytes;
    needs_.first_key = layer.first_key;
    needs_.experts = layer.count;
  } else {
    needs_.left_parts |= MOE_PART_EXPERTS;
  }
  return std::make_unique<MixtureProgram>(layout, areas_, sublayer, options);
}

void ProgramSet::add_head() {
  Layout layout = layout_;
  head_.emplace(Head{{layout, areas_, network_.head_connection()},
                     layout.weights().add(Linear{&network_.head()}),
                     layout.floats(Network::kLogitRows, network_.head().rows)});
  layout.pin(Network::kLogitRows * head_->logits.row_bytes);
  needs_.parts |= MOE_PART_HEAD;
}

moe_device_needs ProgramSet::needs() const {
  moe_device_needs needs = needs_;
  needs.weight_bytes = requirements_.weights.bytes();
  needs.scratch_bytes = requirements_.scratch_bytes;
  needs.pinned_bytes = requirements_.pinned_bytes + Recorder::kOwnBytes;
  return needs;
}

void ProgramSet::allocate(DeviceContext& context, StatePools& state, FunctionRef<void()> go_on) {
  context_ = &context;
  Device& device = context.device();
  for (KvMirror& mirror : mirrors_) mirror.allocate(device);
  for (const auto& [index, stage] : stages_) {
    stage.for_each_block([&](BlockProgram& block) { block.allocate(context, state); });
  }
  const bool has_integer_dots = device.hardware().info.has_integer_dots != 0;
  for (const Encoding& encoding : requirements_.weights.encodings()) {
    for (const Word rows : {1, MOE_MOST_FEW_ROWS, MOE_MOST_FEW_ROWS + 1}) {
      layout_.compile(MatmulKernel::suited_to(rows).kernel_for(encoding, has_integer_dots));
    }
  }
  for (const Kernel& kernel : requirements_.kernels) {
    go_on();
    device.pipeline(kernel);
  }
}

void ProgramSet::install() noexcept {
  for (const auto& [index, stage] : stages_) {
    network_.offload_stage_to(index, this);
    stage.for_each_block([](BlockProgram& block) { block.install(); });
  }
  if (head_) network_.offload_head_to(this, share_.head);
}

void ProgramSet::for_each_block(const Offer& offer, FunctionRef<void(BlockProgram&)> use) const {
  for (size_t index = offer.first_stage; index < offer.end_stage; ++index) {
    stages_.at(index).for_each_block(use);
  }
}

void ProgramSet::decline(const Offer& offer) const {
  for_each_block(offer, [&](BlockProgram& block) { block.decline(offer.batch); });
}

void ProgramSet::record_head(Recorder& recorder, Word rows) {
  recorder.barrier();
  project(recorder, rows, head_->linear, areas_.input, head_->logits);
  recorder.barrier();
  logits_ = recorder.fetch(recorder.pointer(head_->logits), rows * head_->logits.row_bytes)
                .as_rows_of(head_->logits);
}

bool ProgramSet::run(const Offer& offer) {
  const Word rows = offer.batch.rows();
  const Rows& residual = offer.workspace.residual.streams;
  const int width = areas_.streams.width();
  Rows streams;
  const auto record = [&](Recorder& recorder) {
    const Run run{recorder, *context_, offer, rows};
    run.send(residual, areas_.streams);
    recorder.barrier();
    for (size_t index = offer.first_stage; index < offer.end_stage; ++index) {
      if (network_.starts_layer(index)) {
        recorder.submit_if_past(rows <= MOE_MOST_FEW_ROWS ? kFewRowDispatches : kManyRowDispatches);
      }
      stages_.at(index).record(run);
    }
    recorder.make_room(
        {run.bytes(areas_.streams), offer.wants_logits ? run.bytes(head_->logits) : 0});
    streams = run.fetch(areas_.streams);
    if (offer.wants_logits) {
      head_->connection.read(run);
      record_head(recorder, rows);
    }
    recorder.finish();  // while `run` lasts
  };
  // If a value is not finite, the CPU does it all again, and finds where that came from.
  if (!covers(share_.sizes, offer.batch.rows()) ||
      !context_->attempt(&offer.compute.pool, &paces_[offer.first_stage], record) ||
      !is_sound(offer, streams, width)) {
    decline(offer);
    return false;
  }
  copy_rows(offer.compute.pool, rows, width, streams, residual);
  return true;
}

bool ProgramSet::replay(const Offer& offer) {
  const auto record = [&](Recorder& recorder) {
    const Run run{recorder, *context_, offer, static_cast<Word>(offer.batch.rows())};
    for_each_block(offer, [&](BlockProgram& block) { block.replay(run); });
  };
  if (covers(share_.sizes, offer.batch.rows()) &&
      context_->attempt(&offer.compute.pool, nullptr, record)) {
    return true;
  }
  decline(offer);
  return false;
}

void ProgramSet::copy_logits(const Compute& compute, int rows, const Rows& logits) const {
  copy_rows(compute.pool, rows, head_->logits.width(), logits_, logits);
}

bool ProgramSet::run_head(const Compute& compute, const Rows& input, int rows, const Rows& logits) {
  const auto record = [&](Recorder& recorder) {
    const Area& floats = areas_.input.floats;
    const Staged staged = recorder.send(recorder.pointer(floats), rows * floats.row_bytes);
    copy_rows(compute.pool, rows, floats.width(), input, staged.as_rows_of(floats));
    recorder.barrier();
    quantize(recorder, rows, areas_.input);
    record_head(recorder, rows);
  };
  if (!context_->attempt(&compute.pool, &head_pace_, record)) return false;
  copy_logits(compute, rows, logits);
  return true;
}

}  // namespace moe::vulkan
