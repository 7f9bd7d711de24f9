// A block is one sublayer: it reads the normalised residual of every token in a batch and writes
// what is to be added back. A token's result never depends on its batch-mates.
#pragma once

#include <exception>
#include <span>

#include "layers/operations/activations.h"
#include "state/sequence.h"
#include "support/thread_pool.h"

namespace moe {

// Consecutive tokens of one sequence, which are consecutive rows of the batch.
struct Segment {
  const Sequence* sequence;
  int first_position;
  int first_row;
  int rows;
  int output_rows;  // how many of the last rows need logits
  int entry;        // the index of its entry in the step
  int drafts = 0;   // how many of the last rows may yet be taken back
};

struct Place {
  const Sequence* sequence;
  int position;
};

// The owner of a pass, which can cancel its segments and is told of their failures. A segment that
// fails or stops being wanted stays out for the rest of it, so a block may leave that segment's
// rows unfinished.
class Supervisor {
 public:
  virtual bool wants(const Segment& segment) = 0;
  virtual void fail(const Segment& segment, const std::exception_ptr& cause) = 0;

 protected:
  ~Supervisor() = default;
};

struct Batch {
  std::span<const Segment> segments;
  std::span<const Place> places;  // one for each row
  Supervisor* supervisor;
  uint64_t number = 0;      // changes whenever the segments do
  bool sees_ahead = false;  // each token attends to all of its sequence's staged ones

  int rows() const { return static_cast<int>(places.size()); }
};

struct Compute {
  const kernels::Kernels& kernels;
  ThreadPool& pool;
};

// The network owns these, and blocks refer to them: `step_tokens` is settled only at load.
struct Limits {
  int hidden_size;
  int step_tokens;
  int threads;
  int streams = 1;
  int vocabulary_size = 0;
};

class Block {
 public:
  virtual ~Block() = default;

  // Blocks run one at a time, so all of them take their scratch from the same bytes.
  virtual void take_scratch(Arena& arena) = 0;
  virtual bool wants_quantized_input() const = 0;
  // A block that keeps state must see every token, even one whose output nobody reads.
  virtual bool keeps_state() const = 0;
  // Called as a pass begins, to start whatever can be done from the tokens alone.
  virtual void expect(const Compute& /*compute*/, const Batch& /*batch*/) const {}
  virtual void run(const Compute& compute, const Batch& batch, const Activations& input,
                   const Rows& output) = 0;
  // Writes the batch's keys and values to the cache, and computes no output. Only the mixers of
  // draft heads implement this.
  virtual void remember(const Compute& /*compute*/, const Batch& /*batch*/,
                        const Activations& /*input*/) {}
  // Recomputes the block's recurrent state from its logs, after drafts have been rejected.
  virtual void replay(const Compute& /*compute*/, const Batch& /*batch*/) {}
};

}  // namespace moe
