// The C functions of moe.h. A handle shares ownership of the engine, so the host may release
// handles in any order.
#include "engine/drafting.h"
#include "engine/speeds.h"
#include "engine/step.h"
#include "state/image.h"

struct moe_engine {
  std::shared_ptr<moe::Engine> engine;
};

struct moe_model {
  std::shared_ptr<moe::Engine> engine;
  std::shared_ptr<moe::Model> model;
};

struct moe_sequence {
  std::shared_ptr<moe::Engine> engine;
  std::shared_ptr<moe::Sequence> sequence;
  int vocabulary_size;
};

struct moe_image {
  std::shared_ptr<moe::Engine> engine;
  std::shared_ptr<std::optional<moe::Image>> image;  // filled by the engine thread
};

struct moe_step {
  std::shared_ptr<moe::Step::Controls> controls;
};

using moe::guarded;
using moe::require;

namespace {

// Runs `body` on the engine thread, and ends the ticket with whatever that throws.
template <class Body>
void post_once(moe::Engine& engine, uint64_t ticket, Body body, moe::Lane lane = moe::Lane::kNone) {
  engine.post(
      [events = engine.events(), ticket, body = std::move(body)](const moe::Compute& compute) {
        std::exception_ptr failure;
        try {
          body(compute);
        } catch (...) {
          failure = std::current_exception();
        }
        events->finish(ticket, failure);
        return false;
      },
      lane);
}

void report(moe::Events& events, uint64_t ticket, const moe::Sequence& sequence) {
  events.post({.ticket = ticket,
               .kind = MOE_EVENT_EVALUATED,
               .count = static_cast<uint64_t>(sequence.length()),
               .checkpoints = sequence.checkpoints(),
               .paged_length = sequence.paged_length()});
}

std::shared_ptr<moe::vulkan::Driver> driver_of(const moe_engine& engine) {
  require(engine.engine->driver() != nullptr, "no devices have been found");
  return engine.engine->driver();
}

std::vector<int> checked_keys(const moe::Model& model, const int32_t* keys, int32_t count) {
  require(keys != nullptr && count > 0, "a list of Experts is empty");
  std::vector<int> own(keys, keys + count);
  for (const int key : own) {
    require(static_cast<size_t>(key) < model.expert_tokens().size(), "a key is out of range");
  }
  return own;
}

// `fill` makes the image from the sequence.
template <class Fill>
moe_image* post_image(const moe_sequence& sequence, uint64_t ticket, Fill fill) {
  auto handle = std::make_unique<moe_image>(
      moe_image{sequence.engine, std::make_shared<std::optional<moe::Image>>()});
  post_once(*sequence.engine, ticket,
            [events = sequence.engine->events(), image = handle->image, state = sequence.sequence,
             ticket, fill = std::move(fill)](const moe::Compute&) {
              fill(*image, *state);
              report(*events, ticket, image->value().sequence());
            });
  return handle.release();
}

}  // namespace

const char* moe_isa_name(int32_t index) {
  const auto tables = moe::kernels::available();
  return index >= 0 && static_cast<size_t>(index) < tables.size() ? tables[index]->isa : nullptr;
}

moe_status moe_count_performance_cores(int32_t* count, moe_message* error) {
  return guarded(*error, [&] { *count = moe::platform::performance_cores().count; });
}

moe_status moe_engine_create(const moe_engine_options* options, moe_engine** engine,
                             moe_message* error) {
  return guarded(*error,
                 [&] { *engine = new moe_engine{std::make_shared<moe::Engine>(*options)}; });
}

int32_t moe_engine_poll(moe_engine* engine, moe_event* event) {
  return engine->engine->events()->poll(*event) ? 1 : 0;
}

moe_status moe_engine_flush(moe_engine* engine, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] { post_once(*engine->engine, ticket, [](const moe::Compute&) {}); });
}

uint64_t moe_engine_free_bytes(const moe_engine* engine) {
  return engine->engine->budget()->free_bytes();
}

void moe_engine_release(moe_engine* engine) {
  engine->engine->stop();
  delete engine;
}

moe_status moe_engine_time_formats(moe_engine* engine, uint64_t bytes, moe_format_time* formats,
                                   int32_t count, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    require(count >= 0 && bytes <= INT32_MAX, "that is too much to time");
    post_once(*engine->engine, ticket, [=](const moe::Compute& compute) {
      moe::time_formats(compute, bytes, {formats, static_cast<size_t>(count)});
    });
  });
}

moe_status moe_engine_time_reads(moe_engine* engine, const char* path, int32_t direct,
                                 double* seconds, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    post_once(*engine->engine, ticket, [=, file = std::string(path)](const moe::Compute&) {
      *seconds = moe::time_reads(file, direct != 0);
    });
  });
}

int32_t moe_has_vulkan() { return moe::vulkan::is_built() ? 1 : 0; }

moe_status moe_engine_find_devices(moe_engine* engine, const char* loader, uint64_t ticket,
                                   moe_message* error) {
  return guarded(*error, [&] {
    moe::Engine& own = *engine->engine;
    post_once(own, ticket, [&own, library = std::string(loader)](const moe::Compute&) {
      own.driver() = moe::vulkan::open_driver(library.c_str());
    });
  });
}

int32_t moe_engine_device(const moe_engine* engine, int32_t index, moe_device_info* info) {
  const auto& driver = engine->engine->driver();
  const moe_device_info* found = driver ? driver->hardware(index) : nullptr;
  if (found != nullptr) *info = *found;
  return found != nullptr ? 1 : 0;
}

moe_status moe_engine_open_device(moe_engine* engine, int32_t index, double seconds,
                                  uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    post_once(*engine->engine, ticket,
              [driver = driver_of(*engine), index, seconds](const moe::Compute&) {
                driver->open(index, seconds);
              });
  });
}

moe_status moe_engine_probe_device(moe_engine* engine, int32_t device, moe_device_speed* speed,
                                   uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    const uint64_t bytes = engine->engine->budget()->free_bytes() / 2;
    post_once(*engine->engine, ticket,
              [driver = driver_of(*engine), device, speed, bytes](const moe::Compute& compute) {
                *speed = driver->probe(compute, device, bytes);
              });
  });
}

void moe_engine_close_devices(moe_engine* engine) {
  engine->engine->dispose(std::move(engine->engine->driver()));
}

moe_status moe_model_create(moe_engine* engine, const moe_model_options* options, moe_model** model,
                            moe_message* error) {
  return guarded(*error, [&] {
    *model = new moe_model{engine->engine, std::make_shared<moe::Model>(*engine->engine, *options)};
  });
}

moe_status moe_model_add_layer(moe_model* model, const moe_layer* layer, moe_message* error) {
  return guarded(*error, [&] { model->model->network_to_build().add(*layer); });
}

moe_status moe_model_measure(moe_model* model, moe_footprint* footprint, moe_message* error) {
  return guarded(*error, [&] { *footprint = model->model->measure(); });
}

moe_status moe_model_measure_scratch(moe_model* model, int32_t step_tokens, uint64_t* bytes,
                                     moe_message* error) {
  return guarded(*error, [&] { *bytes = model->model->measure_scratch(step_tokens); });
}

moe_status moe_model_measure_share(moe_model* model, int32_t step_tokens,
                                   const moe_device_share* share, moe_device_needs* needs,
                                   moe_message* error) {
  return guarded(*error, [&] { *needs = model->model->measure_share(step_tokens, *share); });
}

moe_status moe_model_load(moe_model* model, const moe_placement* placement, uint64_t ticket,
                          moe_message* error) {
  return guarded(*error, [&] { model->model->load(*placement, ticket); });
}

moe_io moe_model_io(const moe_model* model) { return model->model->io(); }

void moe_model_statistics(const moe_model* model, moe_statistics* statistics) {
  *statistics = model->model->statistics();
}

uint64_t moe_model_used_state_bytes(const moe_model* model) {
  return model->model->loaded() ? model->model->pools()->used_bytes() : 0;
}

uint64_t moe_model_spare_page_bytes(const moe_model* model) {
  return model->model->loaded() ? model->model->pools()->pages.spare_bytes() : 0;
}

void moe_model_measure_growth(const moe_model* model, const moe_growth* growth,
                              moe_state_bytes* bytes) {
  *bytes = model->model->loaded() ? moe::Sequence::measure(model->model->pools()->layout, *growth)
                                  : moe_state_bytes{};
}

moe_status moe_model_compact(moe_model* model, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    require(model->model->loaded(), "the model is not loaded");
    post_once(*model->engine, ticket,
              [pools = model->model->pools()](const moe::Compute&) { pools->compact(); });
  });
}

moe_status moe_model_charge(moe_model* model, uint64_t bytes, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    post_once(*model->engine, ticket,
              [own = model->model, bytes](const moe::Compute&) { own->charge_for_host(bytes); });
  });
}

void moe_model_expert_tokens(const moe_model* model, uint64_t* tokens, int32_t key_count) {
  const auto counts = model->model->expert_tokens();
  std::copy_n(counts.begin(), std::min<size_t>(counts.size(), std::max(key_count, 0)), tokens);
}

moe_status moe_model_warm(moe_model* model, const int32_t* keys, int32_t key_count,
                          uint32_t request, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    require(request != 0, "a warming needs a number");
    std::vector<int> own = checked_keys(*model->model, keys, key_count);
    model->engine->post(
        [model = model->model, own = std::move(own), request, ticket](const moe::Compute&) {
          model->warm(own, request, ticket);
          return false;
        });
  });
}

moe_status moe_model_admit(moe_model* model, const int32_t* keys, int32_t key_count,
                           int32_t evicted_count, uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    std::vector<int> own = checked_keys(*model->model, keys, key_count);
    require(evicted_count >= 0 && evicted_count <= key_count, "too many Experts are to leave");
    model->engine->post(
        [model = model->model, own = std::move(own), evicted_count, ticket](const moe::Compute&) {
          model->admit(std::span(own).first(evicted_count), std::span(own).subspan(evicted_count),
                       ticket);
          return false;
        });
  });
}

void moe_model_device_experts(const moe_model* model, uint8_t* held, int32_t key_count,
                              int32_t* slots, int32_t pool_count) {
  if (const moe::vulkan::Backend* backend = model->model->backend()) {
    backend->describe_experts({held, static_cast<size_t>(std::max(key_count, 0))},
                              {slots, static_cast<size_t>(std::max(pool_count, 0))});
  }
}

void moe_model_time_shaders(moe_model* model, int32_t on) {
  if (moe::vulkan::Backend* backend = model->model->backend()) backend->time_shaders(on != 0);
}

int32_t moe_model_shader_time(const moe_model* model, int32_t index, moe_shader_time* time) {
  const moe::vulkan::Backend* backend = model->model->backend();
  return backend != nullptr && backend->report_shader(index, *time) ? 1 : 0;
}

void moe_model_release(moe_model* model) {
  model->model->abandon_load();
  model->engine->dispose(std::move(model->model));
  delete model;
}

moe_status moe_sequence_create(moe_model* model, moe_sequence** sequence, moe_message* error) {
  return guarded(*error, [&] {
    require(model->model->loaded(), "the model is not loaded");
    *sequence =
        new moe_sequence{model->engine, std::make_shared<moe::Sequence>(model->model->pools()),
                         model->model->network().vocabulary_size()};
  });
}

moe_status moe_sequence_share(moe_sequence* sequence, moe_sequence* source, int32_t length,
                              uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    require(sequence != source && sequence->sequence->pools() == source->sequence->pools(),
            "the source must be another sequence of the same model");
    post_once(*sequence->engine, ticket,
              [events = sequence->engine->events(), copy = sequence->sequence,
               original = source->sequence, length, ticket](const moe::Compute&) {
                require(!copy->in_pass, "the sequence is in a step");
                copy->share(*original, length);
                report(*events, ticket, *copy);
              });
  });
}

moe_status moe_sequence_truncate(moe_sequence* sequence, int32_t length, moe_message* error) {
  return guarded(*error, [&] {
    sequence->engine->post([state = sequence->sequence, length](const moe::Compute&) {
      if (!state->in_pass) state->cut_back(length);
      return false;
    });
  });
}

void moe_sequence_release(moe_sequence* sequence) {
  sequence->engine->dispose(std::move(sequence->sequence));
  delete sequence;
}

moe_status moe_image_take(moe_sequence* sequence, int32_t length, uint64_t ticket,
                          moe_image** image, moe_message* error) {
  return guarded(*error, [&] {
    *image = post_image(*sequence, ticket, [length](auto& made, const moe::Sequence& source) {
      made.emplace(source, length);
    });
  });
}

moe_status moe_image_give(moe_sequence* sequence, const int32_t* tokens, int32_t token_count,
                          const int32_t* outline, int32_t outline_count, uint64_t ticket,
                          moe_image** image, moe_message* error) {
  return guarded(*error, [&] {
    require(token_count > 0 && outline_count > 0, "an image needs tokens and an outline");
    for (const int32_t token : std::span(tokens, token_count)) {
      require(token >= 0 && token < sequence->vocabulary_size, "a token is outside the vocabulary");
    }
    *image = post_image(
        *sequence, ticket,
        [ids = std::vector(tokens, tokens + token_count),
         shape = std::vector(outline, outline + outline_count)](auto& made, moe::Sequence& target) {
          require(!target.in_pass, "the sequence is in a step");
          made.emplace(target, ids, shape);
        });
  });
}

int32_t moe_image_describe(const moe_image* image, const int32_t** outline, uint64_t* bytes) {
  const std::optional<moe::Image>& made = *image->image;
  *outline = made ? made->outline().data() : nullptr;
  *bytes = made ? made->bytes() : 0;
  return made ? static_cast<int32_t>(made->outline().size()) : 0;
}

moe_status moe_image_read(const moe_image* image, uint64_t offset, uint8_t* bytes, uint64_t count,
                          moe_message* error) {
  return guarded(*error, [&] { image->image->value().read(offset, {bytes, count}); });
}

moe_status moe_image_write(moe_image* image, uint64_t offset, const uint8_t* bytes, uint64_t count,
                           moe_message* error) {
  return guarded(*error, [&] { image->image->value().write(offset, {bytes, count}); });
}

void moe_image_release(moe_image* image) {
  image->engine->dispose(std::move(image->image));
  delete image;
}

moe_status moe_draw(const char* isa, const float* logits, const float* scores,
                    const moe_sampling* sampling, const int32_t* history, int32_t history_count,
                    const uint32_t* mask, moe_event* drawn, moe_message* error) {
  return guarded(*error, [&] {
    const moe::kernels::Kernels* kernels = moe::kernels::find_kernels(isa);
    require(kernels != nullptr && history_count >= 0, "a draw has no kernels, or no history");
    const moe::Draw draw = moe::draw_alone(*kernels, logits, scores, *sampling,
                                           {history, static_cast<size_t>(history_count)}, mask);
    drawn->chosen = draw.chosen;
    drawn->top_count = draw.top_count;
    std::copy_n(draw.top.begin(), draw.top_count, drawn->top);
  });
}

moe_status moe_step_submit(moe_model* model, const moe_entry* entries, int32_t entry_count,
                           moe_step_kind kind, uint64_t ticket, moe_step** step,
                           moe_message* error) {
  return guarded(*error, [&] {
    require(entries != nullptr && entry_count > 0, "a step needs an entry");
    const bool is_long = kind == MOE_STEP_LONG;
    auto handle = std::make_unique<moe_step>();
    handle->controls = std::make_shared<moe::Step::Controls>(entry_count, kind == MOE_STEP_REPEAT);
    auto work = std::make_shared<moe::Step>(*model->engine, model->model, handle->controls, is_long,
                                            ticket);
    for (const moe_entry& entry : std::span(entries, entry_count)) {
      require(entry.sequence != nullptr, "an entry needs a sequence");
      work->add(entry, entry.sequence->sequence);
    }
    require(!is_long || !model->model->has_long_step().exchange(true),
            "the model already has a long step");
    model->engine->post(
        [work = std::move(work)](const moe::Compute& compute) { return work->advance(compute); },
        is_long ? moe::Lane::kLong : moe::Lane::kQuick, &handle->controls->weight);
    *step = handle.release();
  });
}

void moe_step_limit(moe_step* step, int32_t entry, int32_t length_limit) {
  auto& limits = step->controls->length_limits;
  if (entry >= 0 && static_cast<size_t>(entry) < limits.size()) limits[entry] = length_limit;
}

void moe_step_weigh(moe_step* step, float weight) {
  if (weight > 0) step->controls->weight = weight;
}

void moe_step_finish(moe_step* step) { step->controls->repeat = false; }

void moe_step_release(moe_step* step) { delete step; }

moe_status moe_model_draft(moe_model* model, const moe_draft_request* requests, int32_t count,
                           uint64_t ticket, moe_message* error) {
  return guarded(*error, [&] {
    auto work = std::make_shared<moe::Drafting>(*model->engine, model->model, ticket);
    for (const moe_draft_request& request : moe::listed(requests, count)) {
      work->add(request.sequence->sequence, request);
    }
    post_once(
        *model->engine, ticket, [work](const moe::Compute& compute) { work->run(compute); },
        moe::Lane::kQuick);
  });
}
