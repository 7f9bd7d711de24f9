#include "engine/speeds.h"

#include <array>
#include <chrono>

#include "experts/read_queue.h"
#include "layers/operations/products.h"
#include "platform/file.h"
#include "platform/memory.h"

namespace moe {
namespace {

// The median, so that the first run can pay for page faults and for waking things.
double usual_seconds(FunctionRef<void(int turn)> run) {
  std::array<double, 5> seconds{};
  for (size_t turn = 0; turn < seconds.size(); ++turn) {
    const auto start = std::chrono::steady_clock::now();
    run(static_cast<int>(turn));
    seconds[turn] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

}  // namespace

void time_formats(const Compute& compute, size_t bytes, std::span<moe_format_time> formats) {
  constexpr int kColumns = 2048;
  // No format has under a bit for a weight.
  const auto most_rows = static_cast<int>(bytes * 8 / kColumns) + kernels::kRowGroup;
  const auto lay_out = [&](Arena& arena) {
    return std::tuple{Activations(arena, 1, kColumns), Rows(arena, 1, most_rows),
                      arena.take<uint8_t>(bytes)};
  };
  Arena measure;
  lay_out(measure);
  const platform::Memory memory(measure.used_bytes());
  Arena arena(memory.data());
  const auto [input, output, weights] = lay_out(arena);
  std::fill_n(weights, bytes, 0x31);  // in every format, numbers of an ordinary size
  std::fill_n(input.floats[0], kColumns, 1.0F);
  compute.kernels.quantize(input.floats[0], kColumns, input.quantized(0));

  for (moe_format_time& each : formats) {
    Matrix matrix{kernels::find_format(compute.kernels, text_of(each.name), each.scaled != 0), 0,
                  kColumns};
    require(matrix.format != nullptr && matrix.group_bytes <= bytes, "that format cannot be timed");
    matrix.rows = static_cast<int>(bytes / matrix.group_bytes) * kernels::kRowGroup;
    matrix.data = weights;
    const auto multiply = [&, &input = input, &output = output](int /*turn*/) {
      project(compute, input, {0, 1}, {{{&matrix}, output}});
    };
    each.seconds = usual_seconds(multiply) / static_cast<double>(matrix.bytes());
  }
}

double time_reads(const std::string& path, bool direct) {
  constexpr int kReads = 4 * ReadQueue::kThreads;
  constexpr uint64_t kReadBytes = 1 << 20;
  constexpr uint64_t kPrime = 1000003;
  const platform::File file(path, direct);
  const uint64_t file_bytes = file.stamp().bytes;
  const size_t bytes = std::min(kReadBytes, file_bytes);
  require(bytes > 0, "an empty file cannot be timed");
  const size_t buffer_bytes = platform::File::buffer_bytes(bytes);
  const platform::Memory buffers(ReadQueue::kThreads * buffer_bytes);
  ThreadPool pool(ReadQueue::kThreads);
  std::atomic<bool> failed = false;
  const double seconds = usual_seconds([&](int turn) {
    // A disk may have a cache of its own, so each turn of direct reads takes other places.
    const uint64_t first = direct ? turn * kReads : 0;
    pool.run(kReads, [&](int index, int thread) {
      const platform::ByteRange range{(first + index) * kPrime % (file_bytes / bytes) * bytes,
                                      bytes};
      moe_message ignored;
      const auto read = [&] {
        if (direct && !file.direct()) file.forget(range);
        file.read(range, buffers.data() + thread * buffer_bytes);
      };
      if (guarded(ignored, read) != MOE_OK) failed = true;
    });
  });
  if (failed) throw Error(MOE_BAD_FILE, path + ": cannot be read");
  return seconds / kReads / static_cast<double>(bytes);
}

}  // namespace moe
