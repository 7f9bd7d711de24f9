// One file of a model, which may be read for as long as the model runs.
//
// A file can fail, be cut short, and come back, in place or under a new inode. So a read that
// fails, or that finds the file written to, opens the path again, and goes on only if samples
// taken at the first opening still match. Any number of threads may fetch at once.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "moe.h"
#include "platform/file.h"

namespace moe {

using platform::ByteRange;

// Where one thread's reads land.
struct ReadBuffer {
  uint8_t* memory = nullptr;  // sized and aligned for platform::File
  platform::Mapping mapping;
};

class ModelFile {
 public:
  explicit ModelFile(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }
  // Direct reads become buffered ones where they are refused; returns the mode in effect.
  moe_io open(moe_io io, bool random_reads);
  void close() { opened_.reset(); }

  // The bytes are valid until the buffer is used again.
  const uint8_t* fetch(ByteRange range, ReadBuffer& buffer);
  void expect(ByteRange range) { current()->file.expect(range); }
  void forget(ByteRange range) { current()->file.forget(range); }
  uint64_t bytes_fetched() const { return bytes_fetched_.load(); }

 private:
  static constexpr int kSamples = 16;

  struct Opened {
    Opened(const std::string& path, bool direct) : file(path, direct), stamp(file.stamp()) {}

    platform::File file;
    platform::File::Stamp stamp;
  };

  std::shared_ptr<const Opened> current();
  std::shared_ptr<const Opened> reopen();
  void check_identity(const Opened& opened);

  std::string path_;
  moe_io io_ = MOE_IO_BUFFERED;
  bool random_reads_ = false;
  std::optional<uint64_t> first_bytes_;
  std::array<size_t, kSamples> sample_hashes_{};
  std::mutex mutex_;
  std::shared_ptr<const Opened> opened_;
  std::atomic<uint64_t> bytes_fetched_{0};
};

using ModelFiles = std::deque<ModelFile>;

// Returns MOE_IO_BUFFERED if direct reads were asked for and no file allows them.
moe_io open_all(ModelFiles& files, moe_io io, bool random_reads);

}  // namespace moe
