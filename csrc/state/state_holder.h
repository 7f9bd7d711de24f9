// Something that may have the only copy of part of a snapshot, as a GPU does.
#pragma once

#include <cstdint>

namespace moe {

class StateHolder {
 public:
  // Copies that part to the snapshot. If this fails, the snapshot is lost.
  virtual void write_back(uint8_t* snapshot) = 0;
  virtual bool has_lost(const uint8_t* snapshot) const = 0;

 protected:
  ~StateHolder() = default;
};

}  // namespace moe
