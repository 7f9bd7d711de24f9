// The buffers through which threads read pieces of tensors.
#pragma once

#include <vector>

#include "platform/memory.h"
#include "support/arena.h"
#include "weights/model_file.h"

namespace moe {

// The buffers of one thread.
struct Staging {
  struct Sizes {
    size_t piece_bytes = 0;
    size_t scale_bytes = 0;
    size_t widened_bytes = 0;
    size_t group_bytes = 0;
  };

  void take(Arena& arena, const Sizes& sizes) {
    using platform::File;
    piece.memory = arena.take<uint8_t>(File::buffer_bytes(sizes.piece_bytes));
    scales.memory = arena.take<uint8_t>(File::buffer_bytes(sizes.scale_bytes));
    // These are whole disk blocks too, which keeps the next thread's buffers aligned.
    widened = arena.take<float>(File::buffer_bytes(sizes.widened_bytes) / sizeof(float));
    group = arena.take<uint8_t>(File::buffer_bytes(sizes.group_bytes));
  }

  ReadBuffer piece;
  ReadBuffer scales;
  float* widened = nullptr;  // a group's scales
  uint8_t* group = nullptr;  // for rows that are wanted as floats
};

// The buffers of all threads, in one allocation. That gets them huge pages, in which a direct read
// is one transfer and not many.
class StagingSet {
 public:
  StagingSet(int threads, const Staging::Sizes& sizes)
      : memory_(bytes(threads, sizes)), each_(threads) {
    Arena arena(memory_.data());
    for (Staging& staging : each_) staging.take(arena, sizes);
  }

  static size_t bytes(int threads, const Staging::Sizes& sizes) {
    Arena arena;
    Staging().take(arena, sizes);
    return threads * arena.used_bytes();
  }

  Staging& operator[](int thread) { return each_[thread]; }

 private:
  platform::Memory memory_;
  std::vector<Staging> each_;
};

}  // namespace moe
