// Once a step is decoding, it allocates nothing. This goes through the C ABI, as Python does.
#include <atomic>
#include <cstdlib>
#include <thread>

#include "check.h"
#include "host.h"

namespace {

std::atomic<long> allocations = 0;

}  // namespace

// Out of line, or GCC takes the pairing of new with free for a mistake.
[[gnu::noinline]] void* operator new(size_t bytes) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace moe::tests {
namespace {

constexpr int kWidth = 64;
constexpr int kExperts = 4;

moe_model* describe(moe_engine* engine, moe_message& error) {
  Tensors tensors({0, kTensors});
  const auto tensor = [&](int rows) { return tensors.matrix(rows, kWidth); };
  const auto linear = [&](int rows) { return moe_linear{tensor(rows), {}}; };
  const char* file = weight_file();
  const moe_norm norm{tensors.vector(kWidth), 1e-6F, 0, 1};
  const moe_input input{&norm, nullptr, nullptr};
  const moe_model_options options{
      &file, 1, "f16", {tensor(kWidth), 1, 1, input, tensor(kWidth), 1, {}, 0}};
  moe_model* model = nullptr;
  moe_model_create(engine, &options, &model, &error);

  const moe_linear square = linear(kWidth);
  const float frequencies[] = {1, 0.1F};
  moe_attention attention{};
  attention.query = attention.key = attention.value = attention.output = square;
  attention.heads = attention.kv_heads = 2;
  attention.head_size = 32;
  attention.scale = 0.01F;
  attention.rope = {frequencies, 2, "half", {}, 1, 0};
  const std::vector<moe_feed_forward> experts(kExperts,
                                              {square, square, square, kWidth, {9, 1, 0, "silu"}});
  const moe_mixture mixture{
      linear(kExperts), experts.data(), kExperts, 2,       "softmax", 1,       1,      {},
      nullptr,          experts.data(), nullptr,  nullptr, {},        nullptr, nullptr};

  moe_sublayer mixer{input, {}, nullptr, 1};
  moe_sublayer feed_forward = mixer;
  mixer.block.attention = &attention;
  feed_forward.block.mixture = &mixture;
  const moe_stage stages[] = {{&mixer, nullptr, nullptr}, {&feed_forward, nullptr, nullptr}};
  const moe_layer layer{stages, 2, {}};
  moe_model_add_layer(model, &layer, &error);
  moe_model_add_layer(model, &layer, &error);
  feed_forward.block = {};
  feed_forward.block.feed_forward = experts.data();
  moe_model_add_layer(model, &layer, &error);
  return model;
}

moe_event next_event(moe_engine* engine) {
  moe_event event;
  while (moe_engine_poll(engine, &event) == 0) std::this_thread::sleep_for(kPollInterval);
  return event;
}

// Returns how many tokens were drawn; `counted` is the allocations after the first.
int decode(moe_engine* engine, moe_model* model, long& counted, moe_message& error) {
  moe_sequence* sequence = nullptr;
  if (moe_sequence_create(model, &sequence, &error) != MOE_OK) return 0;
  // The reply crosses several pages, and into a second span of attention.
  const std::vector<int32_t> prompt(200, 1);
  const moe_sampling sampling{1, 20, 0.9F, 0, 1.1F, 0.1F, 0.1F, 200, 7, kWidth, 3, {}, 0, {}, 0};
  const moe_entry entry{sequence, 0,   prompt.data(), 200, 399, &sampling, nullptr,
                        0,        200, 200,           {},  0,   nullptr,   MOE_OUTPUT_LOGITS,
                        nullptr};
  moe_step* step = nullptr;
  int tokens = 0;
  if (moe_step_submit(model, &entry, 1, MOE_STEP_REPEAT, 1, &step, &error) == MOE_OK) {
    while (next_event(engine).kind == MOE_EVENT_EVALUATED) {
      if (++tokens == 1) allocations = 0;
    }
    counted = allocations;
    moe_step_release(step);
  }
  moe_sequence_release(sequence);
  return tokens;
}

// With no `cached_experts`, all are read at load.
void check_decoding(int cached_experts, moe_cache_policy policy) {
  moe_message error{};
  moe_engine* engine = nullptr;
  const moe_engine_options options{3, nullptr, 1 << 30, -1};
  moe_engine_create(&options, &engine, &error);
  moe_model* model = describe(engine, error);
  moe_footprint footprint{};
  moe_model_measure(model, &footprint, &error);
  const uint64_t cache_bytes = cached_experts * footprint.least_cache_bytes;
  moe_placement placement{};
  placement.step_tokens = 512;
  placement.least_cache_bytes = placement.most_cache_bytes = cache_bytes;
  placement.cache_policy = policy;
  if (moe_model_load(model, &placement, 0, &error) == MOE_OK) {
    while (next_event(engine).kind != MOE_EVENT_DONE) {
    }
  }
  check(allocations > 0, "allocations are counted");

  long counted = -1;
  const int tokens = decode(engine, model, counted, error);
  check(tokens == 200, std::string("200 tokens are drawn ") + error.text);
  check(counted == 0, "decoding allocates nothing, caching " + std::to_string(cached_experts));
  moe_model_release(model);
  moe_engine_release(engine);
}

}  // namespace

void test_allocation() {
  check_decoding(0, MOE_CACHE_FREQUENCY);
  check_decoding(1, MOE_CACHE_FREQUENCY);
  check_decoding(3, MOE_CACHE_ARC);
}

}  // namespace moe::tests
