// Reads a codebook one lane at a time, for an instruction set that has defined `gather`.
#pragma once

#include "kernels/isa/types.h"

namespace moe::kernels::MOE_ISA {

// Four indices for each lane. A byte at `low` has the low eight bits of one, and the same byte of
// `high` has the rest. Scalar loads read them from memory, and stall on one that was just stored.
// So a decoder makes all of a block's indices before it looks any up.
template <const auto& Codebook>
class Indices {
 public:
  void set(const uint8_t* low, U32 high = U32{}) {
    if constexpr (kAreBytes) {
      bytes_ = low;
    } else {
      pairs_[0] = (load<U32>(low) & 0x00FF00FF) | (high << 8 & 0xFF00FF00);
      pairs_[1] = (load<U32>(low) >> 8 & 0x00FF00FF) | (high & 0xFF00FF00);
    }
  }

  // An instruction set may leave junk in bits 4 to 6 of each byte, if no entry uses those.
  Entries look_up() const { return {{item(0), item(1), item(2), item(3)}}; }

 private:
  static constexpr bool kAreBytes = sizeof Codebook == 256 * sizeof(uint32_t);

  U32 item(int number) const {
    if constexpr (kAreBytes) return gather<uint8_t>(Codebook, bytes_, number);
    return gather<uint16_t>(Codebook, &pairs_[number % 2], number / 2);
  }

  const uint8_t* bytes_;
  U32 pairs_[2];
};

}  // namespace moe::kernels::MOE_ISA
