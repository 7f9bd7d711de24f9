#include "engine/model.h"

#include <algorithm>

#include "experts/cached_store.h"
#include "experts/io_probe.h"
#include "experts/resident_store.h"
#include "platform/thread.h"

namespace moe {
namespace {

constexpr uint64_t kProgressBytes = uint64_t{32} << 20;

ModelFiles files_of(const moe_model_options& options) {
  require(options.files != nullptr && options.file_count > 0, "a model needs a file");
  ModelFiles files;
  for (const char* path : std::span(options.files, options.file_count)) files.emplace_back(path);
  return files;
}

const kernels::KvFormat& kv_format_of(const Engine& engine, const moe_model_options& options) {
  const char* name = options.kv_dtype != nullptr ? options.kv_dtype : "";
  const kernels::KvFormat* format = kernels::find_kv_format(engine.kernels(), name);
  require(format != nullptr, "kv_dtype must be f16, bf16, f32 or q8");
  return *format;
}

}  // namespace

Model::Model(const Engine& engine, const moe_model_options& options)
    : threads_(engine.threads()),
      budget_(engine.budget()),
      events_(engine.events()),
      files_(files_of(options)),
      weights_({engine.kernels(), files_}),
      experts_{ExpertCatalog({engine.kernels(), files_}), nullptr},
      network_(options.network, kv_format_of(engine, options), threads_, weights_, experts_),
      samplers_(std::min(threads_, Network::kLogitRows)),
      driver_(engine.driver()) {}

Model::~Model() {
  abandon_load();
  if (loader_.joinable()) loader_.join();
}

Network& Model::network_to_build() {
  require(!loader_.joinable(), "the model cannot change once its load has begun");
  return network_;
}

size_t Model::take_scratch(uint8_t* base) {
  Arena arena(base);
  for (Sampler& sampler : samplers_) sampler.take_scratch(arena, network_.vocabulary_size());
  network_.take_scratch(arena);
  return arena.used_bytes();
}

moe_footprint Model::measure() {
  moe_footprint footprint{};
  network_to_build().state().measure(footprint);
  require(footprint.page_bytes > 0, "a model needs at least one mixer");
  footprint.dense_bytes = weights_.memory_bytes();
  footprint.expert_bytes = experts_.catalog.memory_bytes();
  footprint.dense_file_bytes = weights_.file_bytes();
  footprint.expert_file_bytes = experts_.catalog.file_bytes();
  footprint.expert_count = experts_.catalog.size();
  CachedStore::measure(experts_.catalog, footprint);
  return footprint;
}

uint64_t Model::measure_scratch(int step_tokens) {
  network_to_build().set_step_tokens(step_tokens);
  return take_scratch(nullptr) + experts_.catalog.table_bytes();
}

moe_device_needs Model::measure_share(int step_tokens, const moe_device_share& share) {
  measure_scratch(step_tokens);
  return vulkan::measure(network_, experts_.catalog, share);
}

void Model::load(const moe_placement& placement, uint64_t ticket) {
  const moe_footprint footprint = measure();
  const bool cached = placement.least_cache_bytes > 0;
  require(!cached || experts_.catalog.size() > 0, "a model without Experts cannot cache them");
  charged_bytes_ = placement.host_bytes + footprint.dense_bytes +
                   measure_scratch(placement.step_tokens) +
                   (cached ? footprint.cache_scratch_bytes + placement.least_cache_bytes
                           : footprint.expert_bytes);
  require(placement.share_count >= 0 && placement.pool_count >= 0 &&
              (placement.share_count == 0 || driver_ != nullptr),
          "a model cannot be placed on devices that have not been found");
  shares_.assign(placement.shares, placement.shares + placement.share_count);
  expert_pools_.assign(placement.pools, placement.pools + placement.pool_count);
  pools_ = std::make_shared<StatePools>(budget_, network_.state());
  loader_ = std::thread([this, placement, ticket] {
    platform::prepare_thread("moe-load");
    std::exception_ptr failure;
    try {
      take_memory(placement);
      read_weights(placement, ticket);
      if (!shares_.empty()) use_devices();
      loaded_ = true;
    } catch (...) {
      failure = std::current_exception();
    }
    events_->finish(ticket, failure);
  });
}

void Model::take_memory(const moe_placement& placement) {
  charge_.emplace(budget_, charged_bytes_, "the model");
  take_scratch(scratch_.emplace(take_scratch(nullptr)).data());
  if (placement.least_cache_bytes > 0) {
    experts_.store = std::make_unique<CachedStore>(experts_.catalog, files_, placement, budget_);
  } else {
    experts_.store = std::make_unique<ResidentStore>(experts_.catalog, weights_);
  }
}

void Model::read_weights(const moe_placement& placement, uint64_t ticket) {
  const bool cached = placement.least_cache_bytes > 0;
  moe_io io = placement.io;
  if (io == MOE_IO_AUTO) {
    // Weights that are read only once gain from a page cache that an earlier run has filled.
    io = cached ? probe_io(experts_.catalog, files_, placement.page_cache_has_room != 0)
                : MOE_IO_BUFFERED;
  }
  io_ = open_all(files_, io, cached);
  std::atomic<uint64_t> bytes_read = 0;
  weights_.load(threads_, [&](uint64_t bytes) {
    const uint64_t total = bytes_read += bytes;
    if (total / kProgressBytes != (total - bytes) / kProgressBytes) {
      events_->post({.ticket = ticket, .kind = MOE_EVENT_PROGRESS, .count = total});
    }
    return !abandoned_;
  });
  if (cached) return;
  for (ModelFile& file : files_) file.close();
}

void Model::use_devices() {
  const auto carry_on = [&] { require(!abandoned_, "the load was abandoned"); };
  backend_ = driver_->place({network_, experts_, *pools_, shares_, expert_pools_, carry_on});
}

void Model::charge_for_host(uint64_t bytes) {
  if (host_charge_) return;
  host_charge_.emplace(budget_, bytes, "grammar tables");
  charged_bytes_ += bytes;
}

void Model::admit(std::span<const int> evicted, std::span<const int> admitted, uint64_t ticket) {
  const auto on_done = [events = events_, ticket](const std::exception_ptr& failure) {
    events->finish(ticket, failure);
  };
  try {
    require(backend() != nullptr, "the model uses no device");
    backend_->admit(evicted, {admitted.begin(), admitted.end()}, on_done);
  } catch (...) {
    on_done(std::current_exception());
  }
}

void Model::warm(std::span<const int> keys, uint32_t request, uint64_t ticket) {
  const auto on_warm = [events = events_, ticket](int held, const std::exception_ptr& failure) {
    moe_message ignored;
    guarded(ignored, [&] {
      events->post(
          {.ticket = ticket, .kind = MOE_EVENT_PROGRESS, .count = static_cast<uint64_t>(held)});
    });
    events->finish(ticket, failure);
  };
  try {
    experts_.store->warm(keys, request, on_warm);
  } catch (...) {
    on_warm(0, std::current_exception());
  }
}

std::span<const std::atomic<uint64_t>> Model::expert_tokens() const {
  if (!loaded()) return {};
  return experts_.store->tokens();
}

moe_statistics Model::statistics() const {
  moe_statistics statistics{};
  if (!loaded()) return statistics;
  statistics.steps = steps_;
  statistics.state_bytes = pools_->held_bytes();
  statistics.resident_bytes = charged_bytes_ + statistics.state_bytes;
  statistics.bytes_read = weights_.table_bytes_fetched();
  for (const ModelFile& file : files_) statistics.bytes_read += file.bytes_fetched();
  experts_.store->report(statistics);
  if (backend_) backend_->report(statistics);
  return statistics;
}

}  // namespace moe
