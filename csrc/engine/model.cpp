#include "engine/model.h"

#include <algorithm>

#include "experts/resident_store.h"
#include "platform/thread.h"

namespace moe {
namespace {

// Each needs several rows as wide as the vocabulary, and drawing is a small part of a step.
constexpr int kMostSamplers = 4;
constexpr uint64_t kProgressBytes = uint64_t{32} << 20;

std::vector<std::string> paths_of(const moe_model_options& options) {
  require(options.files != nullptr && options.file_count > 0, "a model needs a file");
  return {options.files, options.files + options.file_count};
}

}  // namespace

Model::Model(const Engine& engine, const moe_model_options& options)
    : threads_(engine.threads()),
      budget_(engine.budget()),
      events_(engine.events()),
      weights_(engine.kernels(), paths_of(options)),
      experts_(std::make_unique<ResidentStore>(weights_)),
      network_(options, engine.kernels(), threads_, weights_, *experts_),
      samplers_(std::min(threads_, kMostSamplers)) {}

Model::~Model() {
  abandon_load();
  if (loader_.joinable()) loader_.join();
}

Network& Model::network_to_build() {
  require(!charge_, "the model cannot change once its load has begun");
  return network_;
}

size_t Model::take_scratch(uint8_t* base) {
  Arena arena(base);
  for (Sampler& sampler : samplers_) sampler.take_scratch(arena, network_.vocabulary_size());
  network_.take_scratch(arena);
  return arena.used_bytes();
}

moe_footprint Model::measure() {
  require(network_to_build().page_bytes() > 0, "a model needs at least one mixer");
  return {
      .dense_bytes = weights_.memory_bytes() - experts_->memory_bytes(),
      .expert_bytes = experts_->memory_bytes(),
      .scratch_bytes = take_scratch(nullptr),
      .file_bytes = weights_.file_bytes(),
      .page_bytes = network_.page_bytes(),
      .page_tokens = kernels::kPageTokens,
  };
}

void Model::load(uint64_t host_bytes, uint64_t ticket) {
  const moe_footprint footprint = measure();
  charged_bytes_ = weights_.memory_bytes() + footprint.scratch_bytes + host_bytes;
  charge_.emplace(budget_, charged_bytes_, "the model");
  take_scratch(scratch_.emplace(footprint.scratch_bytes).data());
  pages_ = std::make_shared<PagePool>(budget_, footprint.page_bytes);
  loader_ = std::thread([this, ticket] {
    platform::prepare_thread("moe-load");
    moe_message ignored;
    guarded(ignored, [&] { read_weights(ticket); });
  });
}

void Model::read_weights(uint64_t ticket) {
  moe_message message;
  const moe_status status = guarded(message, [&] {
    weights_.load(threads_, [&](uint64_t bytes) {
      const uint64_t total = bytes_read_ += bytes;
      if (total / kProgressBytes != (total - bytes) / kProgressBytes) {
        events_->post({.ticket = ticket, .kind = MOE_EVENT_PROGRESS, .count = total});
      }
      return !abandoned_;
    });
  });
  loaded_ = status == MOE_OK;
  if (status != MOE_OK) {
    events_->post(
        {.ticket = ticket, .kind = MOE_EVENT_FAILED, .status = status, .message = message.text});
  }
  events_->post({.ticket = ticket, .kind = MOE_EVENT_DONE});
}

moe_statistics Model::statistics() const {
  const uint64_t state_bytes = pages_ ? pages_->held_bytes() : 0;
  return {
      .steps = steps_,
      .expert_hits = experts_->hits,
      .expert_misses = experts_->misses,
      .bytes_read = bytes_read_,
      .resident_bytes = charged_bytes_ + state_bytes,
      .state_bytes = state_bytes,
  };
}

}  // namespace moe
