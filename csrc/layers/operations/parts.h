// What blocks are built from. The model owns all of it.
#pragma once

#include "experts/expert_store.h"
#include "layers/operations/rope.h"
#include "state/layout.h"
#include "weights/weight_set.h"

namespace moe {

struct Parts {
  const Limits& limits;
  WeightSet& weights;
  Experts& experts;
  Ropes& ropes;
  const kernels::KvFormat& kv;
  StateLayout& state;
  int origin = 0;            // the first position that attention reads, and from which groups count
  int attention_inputs = 1;  // how many rows of the hidden size Attention reads, side by side
};

// Checks a size by which a row is split, such as a head's. Kernels take whole row groups only.
inline int whole_groups(int size, const char* what, int most = kernels::kLargestHead) {
  if (size >= 1 && size <= most && size % kernels::kRowGroup == 0) return size;
  throw Error(MOE_UNSUPPORTED, std::string(what) + " must be a multiple of 32 up to " +
                                   std::to_string(most) + ", not " + std::to_string(size));
}

// Checks a count that multiplies such a size, such as the number of heads.
inline int checked_count(int count, const char* what) {
  constexpr int kMost = 1024;
  if (count >= 1 && count <= kMost) return count;
  throw Error(MOE_BAD_ARGUMENT, std::string(what) + " must be from 1 to 1024");
}

template <class Item>
std::span<const Item> listed(const Item* items, int count) {
  require(items != nullptr && count >= 1, "a block has an empty list");
  return {items, static_cast<size_t>(count)};
}

}  // namespace moe
