// How a block reads the residual streams, and how its output joins them.
#pragma once

#include <memory>

#include "layers/operations/parts.h"

namespace moe {

inline constexpr int kMostStreams = 8;

struct Residual {
  Rows streams;  // one after another
  Rows shares;   // what a connection's `read` leaves for its `write`
};

class Connection {
 public:
  // What a device needs to know of it.
  struct Spec {
    enum class Kind { kOneStream, kGated, kSinkhorn };

    Kind kind;
    Norm norm;
    Linear shares{};  // gives the residual's
    // For gated streams.
    Linear down{};
    Linear up{};
    // For Sinkhorn streams.
    const Vector* bias = nullptr;
    const Vector* scales = nullptr;
    int iterations = 0;
    float epsilon = 0;
  };

  virtual ~Connection() = default;

  virtual Spec spec() const = 0;
  // Only `read` uses this scratch, so blocks may take the same bytes.
  virtual void take_scratch(Arena& /*arena*/) {}
  virtual void read(const Compute& compute, int rows, const Residual& residual,
                    const Activations& input, bool quantize) const = 0;
  virtual void write(const Compute& compute, const Residual& residual, int row, const float* output,
                     float scale) const = 0;
  // What the last `read` made of a row, before any norm.
  virtual void mix(const Compute& compute, const Residual& residual, int row,
                   float* values) const = 0;
};

// A connection made `for_head` feeds the output head, so its `write` is never called.
std::unique_ptr<Connection> make_connection(const moe_input& description, const Parts& parts,
                                            bool for_head);

}  // namespace moe
