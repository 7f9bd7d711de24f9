#include "experts/io_probe.h"

#include <chrono>

#include "experts/read_queue.h"
#include "support/error.h"
#include "support/thread_pool.h"

namespace moe {
namespace {

constexpr int kReadsPerTrial = 32;
constexpr int kTrials = 3;
// Buffered reads also take a copy's CPU time, and push the application's files out of memory.
constexpr double kGainThatBufferingNeeds = 1.3;

struct Sample {
  ModelFile* file;
  ByteRange range;
};

// Trials read different Experts, since a disk may have a cache of its own.
class Trial {
 public:
  Trial(const ExpertCatalog& catalog, const ModelFiles& files, moe_io io, int turn) {
    std::map<int, ModelFile*> opened;
    for (int64_t index = turn; index < kTrials * kReadsPerTrial; index += kTrials) {
      const auto key = static_cast<int>(index * catalog.size() / (kTrials * kReadsPerTrial));
      const TensorSource& source = catalog.parts(key).front().source;
      ModelFile*& file = opened[source.file()];
      if (file == nullptr) {
        file = &files_.emplace_back(files[source.file()].path());
        granted_ |= file->open(io, true) == io;
      }
      samples_.push_back({file, source.range(0, source.piece_rows(0))});
    }
  }

  bool granted() const { return granted_; }

  void forget() {
    for (const Sample& sample : samples_) sample.file->forget(sample.range);
  }

  double seconds_per_byte(ThreadPool& pool, StagingSet& staging) {
    std::atomic<uint64_t> bytes = 1;
    const auto started = std::chrono::steady_clock::now();
    pool.run(kReadsPerTrial, [&](int index, int thread) {
      // The load reports a file that cannot be read.
      moe_message ignored;
      guarded(ignored, [&] {
        samples_[index].file->fetch(samples_[index].range, staging[thread].piece);
        bytes += samples_[index].range.bytes;
      });
    });
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
    return elapsed.count() / static_cast<double>(bytes);
  }

 private:
  ModelFiles files_;
  std::vector<Sample> samples_;
  bool granted_ = false;
};

}  // namespace

moe_io probe_io(const ExpertCatalog& catalog, const ModelFiles& files, bool page_cache_has_room) {
  Trial direct(catalog, files, MOE_IO_DIRECT, 0);
  if (!direct.granted()) return MOE_IO_BUFFERED;
  Trial buffered(catalog, files, MOE_IO_BUFFERED, 1);
  StagingSet staging(ReadQueue::kThreads, catalog.staging_sizes());
  ThreadPool pool(ReadQueue::kThreads);

  // An untimed run pays for the buffers' pages, and for waking the disk.
  Trial(catalog, files, MOE_IO_DIRECT, 2).seconds_per_byte(pool, staging);
  if (page_cache_has_room) {
    buffered.seconds_per_byte(pool, staging);
  } else {
    buffered.forget();
  }
  const double buffered_cost = buffered.seconds_per_byte(pool, staging);
  const double direct_cost = direct.seconds_per_byte(pool, staging);
  return buffered_cost * kGainThatBufferingNeeds < direct_cost ? MOE_IO_BUFFERED : MOE_IO_DIRECT;
}

}  // namespace moe
