// A file opened for positional reads, which any number of threads may make at once. Every error
// names the file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace moe::platform {

struct ByteRange {
  uint64_t offset;
  size_t bytes;

  uint64_t end() const { return offset + bytes; }
};

// Part of a file, mapped into memory and paged in.
class Mapping {
 public:
  Mapping() = default;
  ~Mapping() { reset(); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

 private:
  friend class File;
  void reset() noexcept;

  void* address_ = nullptr;
  size_t bytes_ = 0;
};

class File {
 public:
  // What direct reads need of offsets, lengths and addresses.
  static constexpr size_t kAlignment = 4096;

  // Changes whenever the file is written to.
  struct Stamp {
    uint64_t bytes;
    int64_t modified_nanoseconds;

    bool operator==(const Stamp&) const = default;
  };

  // With `direct`, reads pass the page cache by, unless the file system refuses. On Windows,
  // `path` is UTF-8.
  File(std::string path, bool direct);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // A buffer for `bytes` at any offset must be this large, and aligned.
  static constexpr size_t buffer_bytes(size_t bytes) {
    return (bytes / kAlignment + 2) * kAlignment;
  }

  bool direct() const { return direct_; }
  Stamp stamp() const;
  // Each of these gives the whole range, and returns where it starts.
  const uint8_t* read(ByteRange range, uint8_t* buffer) const;
  const uint8_t* map(ByteRange range, Mapping& mapping) const;

  // Hints: read nothing ahead of what is asked for; start to bring a range into the page cache;
  // drop one from it.
  void expect_random_reads() const;
  void expect(ByteRange range) const;
  void forget(ByteRange range) const;

 private:
  [[noreturn]] void fail(const char* action, const std::string& cause) const;

  // Each system has its own of these.
  bool open_direct();
  size_t read_some(ByteRange range, uint8_t* buffer) const;  // 0 at the end of the file
  const uint8_t* page_in(ByteRange range, Mapping& mapping) const;

  std::string path_;
  intptr_t handle_ = -1;
  bool direct_ = false;
};

}  // namespace moe::platform
