// A file opened for positional reads, which any number of threads may make at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace moe::platform {

class File {
 public:
  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // Reads exactly `bytes`, or throws an error that names the file.
  void read(uint64_t offset, size_t bytes, uint8_t* destination) const;

 private:
  std::string path_;
  intptr_t handle_;
};

}  // namespace moe::platform
