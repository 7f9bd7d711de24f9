// Zeroed memory straight from the system, in huge pages where it offers them. It goes back to the
// system when freed, which memory from malloc need not.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moe::platform {

class Memory {
 public:
  explicit Memory(size_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  uint8_t* data() const { return data_; }
  // Gives back the whole huge pages from here on. They can be used again.
  void discard_from(size_t offset) const noexcept;

 private:
  static constexpr size_t kHugePageBytes = size_t{2} << 20;

  size_t bytes_;
  void* mapping_;
  uint8_t* data_;
};

}  // namespace moe::platform
