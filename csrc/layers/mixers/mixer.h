// A block that mixes tokens, in three parts: projections, the work that needs sequence state, and
// projections again. The first and the last are only described, so a device can do them.
#pragma once

#include "layers/mixers/specs.h"
#include "layers/operations/products.h"

namespace moe {

// Runs a mixer's projections on every row of a batch, or records them for a device. It may tell
// buffers apart by the address of their `Rows`.
class Projector {
 public:
  // The input must already be quantized if any of the projections takes it so on the CPU.
  virtual void project(const Activations& input, std::initializer_list<Projection> projections) = 0;
  virtual void project(const GroupedLinear& linears, const Activations& input,
                       const Rows& output) = 0;
  // Quantizes the input, if `reader` takes it so.
  virtual void ready(const Linear& reader, const Activations& input) = 0;
  // Normalises in place, and writes the result both as floats and quantized.
  virtual void normalise(const Norm& norm, const Activations& values, int width) = 0;
  // Returns false only if no token passes the test. The caller may then skip the work that such
  // tokens would need.
  virtual bool any(FunctionRef<bool(const Place&)> test) = 0;

 protected:
  ~Projector() = default;
};

class CpuProjector final : public Projector {
 public:
  CpuProjector(const Compute& compute, const Batch& batch) : compute_(compute), batch_(batch) {}

  void project(const Activations& input, std::initializer_list<Projection> projections) override {
    moe::project(compute_, input, {0, batch_.rows()}, projections);
  }
  void project(const GroupedLinear& linears, const Activations& input,
               const Rows& output) override {
    linears.run(compute_, batch_.rows(), input, output);
  }
  void ready(const Linear& reader, const Activations& input) override {
    compute_.pool.for_rows(batch_.rows(),
                           [&](int row) { ready_for(compute_, reader, input, row); });
  }
  void normalise(const Norm& norm, const Activations& values, int width) override {
    compute_.pool.for_rows(batch_.rows(), [&](int row) {
      moe::normalise(compute_, norm, values.floats[row], width);
      compute_.kernels.quantize(values.floats[row], width, values.quantized(row));
    });
  }
  bool any(FunctionRef<bool(const Place&)> test) override {
    return std::any_of(batch_.places.begin(), batch_.places.end(), test);
  }

 private:
  const Compute& compute_;
  const Batch& batch_;
};

class Mixer : public Block {
 public:
  virtual void enter(Projector& projector, const Activations& input) const = 0;
  // Reads the projections that `enter` wrote. After any of the three parts, the CPU can start again
  // from `enter`, as it does when a device fails.
  virtual void mix(const Compute& compute, const Batch& batch) const = 0;
  virtual void leave(Projector& projector, const Rows& output) const = 0;
  // With one of these, a device can do `mix` too.
  virtual std::optional<AttentionSpec> as_attention() const { return std::nullopt; }
  virtual std::optional<RecurrenceSpec> as_recurrence() const { return std::nullopt; }

  bool keeps_state() const final { return true; }
  void run(const Compute& compute, const Batch& batch, const Activations& input,
           const Rows& output) final {
    CpuProjector projector(compute, batch);
    enter(projector, input);
    mix(compute, batch);
    leave(projector, output);
  }
};

}  // namespace moe
