// Where a mixture finds its Experts. Layers hold no Expert themselves, so whether one is resident
// or has to be fetched is the store's business alone.
#pragma once

#include <atomic>
#include <span>

#include "moe.h"
#include "support/function_ref.h"
#include "weights/matrix.h"

namespace moe {

struct Expert {
  int id;
  const FeedForward* weights;
};

// What a mixture must know of its Experts before it has any of them.
struct ExpertLayer {
  int index;
  int width;  // the widest
  bool wants_quantized_input;
};

class ExpertStore {
 public:
  virtual ~ExpertStore() = default;

  virtual ExpertLayer add_layer(std::span<const moe_feed_forward> experts, int hidden_size) = 0;

  // Calls `use` until it has had each wanted Expert once, in any order and any number of waves.
  // An Expert is valid only during the call that brings it.
  virtual void visit(int layer, std::span<const int> wanted,
                     FunctionRef<void(std::span<const Expert>)> use) = 0;

  virtual uint64_t memory_bytes() const = 0;

  std::atomic<uint64_t> hits{0};
  std::atomic<uint64_t> misses{0};
};

}  // namespace moe
