// A few extra layers that guess the model's next tokens from its hidden states.
//
// Every pass lets the head cache its keys and values beside the model's own, which takes a few
// small products. So any sequence can be drafted from, wherever its state came from. Drafting
// writes only past the end of a sequence that is thrown away afterwards.
#pragma once

#include <vector>

#include "layers/embeddings/embedding.h"
#include "layers/heads/draft_output.h"
#include "layers/heads/taps.h"
#include "layers/residual/sublayer.h"

namespace moe {

// What heads borrow from their model.
struct Borrowed {
  const Embedding& embedding;
  const Connection& head_connection;
  const OutputHead& head;
};

class DraftHead {
 public:
  // What one pass of drafting takes and gives for each sequence.
  struct Shape {
    int rows = 1;  // the latest token, and then `filler`s
    int32_t filler = 0;
    int first_draft_row = 0;
    bool chains = true;  // whether another pass can follow, with the last draft
  };

  virtual ~DraftHead() = default;

  const Shape& shape() const { return shape_; }
  const DraftOutput& output() const { return output_; }
  void take_shared_scratch(SharedArena& arena);
  // Takes the scratch that has to outlast a block's run, or the logits, which are in the shared.
  virtual void take_own_scratch(Arena& arena) { output_.take_scratch(arena); }
  virtual void take_scratch(Arena& /*arena*/) {}

  // How many values the head keeps after the streams, in each row of the model's residual.
  virtual int extra_columns() const { return taps_.width(); }
  // Called after the embedding, as layer -1, and after each layer of the model.
  void tap(const Compute& compute, int rows, int layer, const Residual& residual) const {
    taps_.take(compute, rows, layer, residual);
  }
  bool taps(int layer) const { return taps_.has(layer); }
  // The last layer of the model whose output the head reads.
  int last_tap() const { return taps_.last(); }
  // Called after the model's last layer.
  virtual void remember(const Compute& compute, const Batch& batch, const Workspace& model) = 0;
  void replay(const Compute& compute, const Batch& batch) const;

  // Leaves in `workspace.input` what the output turns into logits: each segment's first
  // `output_rows` drafts, packed from row 0.
  virtual void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) = 0;
  // Makes a row's logits those of the model's vocabulary, given the token before it. Returns the
  // chance that its draft is good.
  virtual float refine(const Compute& /*compute*/, const Workspace& /*workspace*/, int /*row*/,
                       int32_t /*previous*/, float* logits) const {
    output_.spread(logits);
    return 1;
  }

 protected:
  explicit DraftHead(const DraftOutput& output) : output_(output) {}

  // Returns the description of the layer's mixer.
  const moe_block& add_layer(const moe_layer& layer, const Parts& parts);

  Shape shape_;
  Taps taps_;
  DraftOutput output_;
  std::vector<Sublayer> sublayers_;  // a mixer, and then a feed-forward, for each layer
  std::unique_ptr<Connection> head_connection_;
};

// Returns null if the model has no draft head.
std::unique_ptr<DraftHead> make_draft_head(const moe_draft_head& description, const Parts& parts,
                                           const Borrowed& borrowed);

}  // namespace moe
