#include "vulkan/probe.h"

#include <chrono>

#include "layers/operations/products.h"
#include "platform/memory.h"
#include "vulkan/device_context.h"
#include "vulkan/operations.h"

namespace moe::vulkan {
namespace {

constexpr int kColumns = 4096;
// Larger than most caches, so that both sides read from memory as they do for a model.
constexpr size_t kLargestBytes = size_t{64} << 20;
// A device that takes this long is too slow for its caches to have distorted the timing.
constexpr double kLongEnoughSeconds = 0.005;

struct Times {
  double few;
  double many;
  double upload = 0;
};

// The first run pays for compiling, and for waking the device.
double least_seconds(FunctionRef<void()> run) {
  Seconds least{1e9};
  for (int turn = 0; turn < 4; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    run();
    least = std::min<Seconds>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count();
}

Times time_rows(FunctionRef<void(int rows)> run) {
  return {least_seconds([&] { run(1); }), least_seconds([&] { run(MOE_PROBE_ROWS); })};
}

// A matrix in the commonest format. Any byte is a valid weight there; these make small ones.
class Sample {
 public:
  Sample(const Compute& compute, size_t bytes)
      : compute_(compute), matrix_{kernels::find_format(compute.kernels, "Q4_K"), 0, kColumns} {
    matrix_.rows = static_cast<int>(parts_of(bytes, matrix_.group_bytes)) * kernels::kRowGroup;
    uint8_t* base = memory_.emplace(take_memory(nullptr)).data();
    take_memory(base);
    std::fill_n(base, matrix_.bytes(), 0x11);
    for (int row = 0; row < MOE_PROBE_ROWS; ++row) {
      std::fill_n(input_.floats[row], kColumns, 1.0F);
      compute.kernels.quantize(input_.floats[row], kColumns, input_.quantized(row));
    }
  }

  double bytes() const { return static_cast<double>(matrix_.bytes()); }

  Times on_cpu() const {
    return time_rows([&](int rows) {
      moe::project(compute_, input_, {0, rows}, {{{&matrix_}, output_}});
    });
  }

  Times on(Device& device) const {
    const Limits limits{kColumns, MOE_PROBE_ROWS, 1};
    Requirements requirements{limits};
    Layout layout(requirements);
    const DeviceLinear linear = layout.weights().add(Linear{&matrix_});
    const Values input = layout.values(MOE_PROBE_ROWS, kColumns);
    const Area output = layout.pin(layout.floats(MOE_PROBE_ROWS, matrix_.rows));
    layout.pin(input.floats);
    Counters counters;
    DeviceContext context(device, requirements, counters);
    requirements.weights.upload(device, context.uploader(), [] {});
    Pace pace;
    Times times = time_rows([&](int rows) {
      const auto multiply = [&](Recorder& recorder) {
        recorder.send(recorder.pointer(input.floats),
                      std::span<const float>(input_.floats.values, rows * input_.floats.stride));
        recorder.barrier();
        quantize(recorder, rows, input);
        recorder.barrier();
        project(recorder, rows, linear, input, output);
        recorder.barrier();
        recorder.fetch(recorder.pointer(output), rows * output.row_bytes);
      };
      if (context.attempt(&compute_.pool, &pace, multiply)) return;
      moe_statistics statistics{};
      counters.report(statistics);
      throw DeviceError(statistics.device_error.text);
    });
    times.upload = least_seconds([&] {
      for (const Stack::Piece& piece : linear.weight->pieces) {
        context.uploader().write(piece.location, matrix_, piece.first_group, piece.groups,
                                 &compute_.pool);
      }
      context.uploader().flush();
    });
    return times;
  }

 private:
  size_t take_memory(uint8_t* base) {
    Arena arena(base);
    matrix_.data = arena.take<uint8_t>(matrix_.bytes());
    input_ = Activations(arena, MOE_PROBE_ROWS, kColumns);
    output_ = Rows(arena, MOE_PROBE_ROWS, matrix_.rows);
    return arena.used_bytes();
  }

  const Compute& compute_;
  Matrix matrix_;
  std::optional<platform::Memory> memory_;
  Activations input_;
  Rows output_;
};

}  // namespace

moe_device_speed measure_speed(const Compute& compute, Device& device, size_t host_bytes) {
  const double latency = Sample(compute, 1).on(device).few;
  const size_t most_bytes = std::min(kLargestBytes, host_bytes);
  for (size_t bytes = size_t{1} << 20;; bytes *= 8) {
    const Sample sample(compute, std::min(bytes, most_bytes));
    const Times own = sample.on(device);
    if (own.few < kLongEnoughSeconds && bytes < most_bytes) continue;
    const Times cpu = sample.on_cpu();
    // A quarter at least, since the difference of two noisy times may be nothing.
    const auto per_byte = [&](double seconds) {
      return std::max(seconds - latency, seconds / 4) / sample.bytes();
    };
    return {latency,
            per_byte(own.few),
            per_byte(own.many),
            cpu.few / sample.bytes(),
            cpu.many / sample.bytes(),
            own.upload / sample.bytes()};
  }
}

}  // namespace moe::vulkan
