// A few extra layers that guess the model's next tokens from its hidden states.
//
// Every pass lets the head cache its keys and values beside the model's own, which takes a few
// small products. So any sequence can be drafted from, wherever its state came from. Drafting
// writes only past the end of a sequence that is thrown away afterwards.
#pragma once

#include <vector>

#include "layers/embeddings/embedding.h"
#include "layers/residual/sublayer.h"

namespace moe {

// The output head's products are scaled, and then become cap * tanh(logit / cap) unless cap is 0.
struct LogitShaping {
  float scale;
  float cap;
};

class DraftHead {
 public:
  // What one pass of drafting takes and gives.
  struct Shape {
    int rows = 1;  // the latest token, and then `filler`s
    int32_t filler = 0;
    int first_draft_row = 0;
    bool chains = true;  // whether another pass can follow, with the last draft
  };

  virtual ~DraftHead() = default;

  const Shape& shape() const { return shape_; }
  void take_shared_scratch(SharedArena& arena);
  // Takes the scratch that `refine` uses. That cannot be shared, since the logits are in the shared
  // scratch by then.
  virtual void take_own_scratch(Arena& /*arena*/) {}
  virtual void take_scratch(Arena& arena) = 0;

  // How many values the head keeps after the streams, in each row of the model's residual.
  virtual int extra_columns() const = 0;
  // Called after each layer of the model, and after the last.
  virtual void tap(const Compute& /*compute*/, int /*rows*/, int /*layer*/,
                   const Residual& /*residual*/) const {}
  virtual void remember(const Compute& compute, const Batch& batch, const Workspace& model) = 0;
  void replay(const Compute& compute, const Batch& batch) const;
  // The last layer of the model whose output the head reads.
  virtual int last_tap() const { return 0; }

  // Leaves in `workspace.input` what the model's output head turns into logits.
  virtual void draft(const Compute& compute, const Batch& batch, const Workspace& workspace) = 0;
  virtual LogitShaping shaping(LogitShaping models) const { return models; }
  // Corrects a row's logits for the token before it, and returns the chance that its draft is good.
  virtual float refine(const Compute& /*compute*/, const Workspace& /*workspace*/, int /*row*/,
                       int32_t /*previous*/, float* /*logits*/) const {
    return 1;
  }

 protected:
  // Returns the description of the layer's mixer.
  const moe_block& add_layer(const moe_layer& layer, const Parts& parts);

  Shape shape_;
  std::vector<Sublayer> sublayers_;  // a mixer, and then a feed-forward, for each layer
  std::unique_ptr<Connection> head_connection_;
};

// What heads borrow from their model.
struct Borrowed {
  const Embedding& embedding;
  const Connection& head_connection;
};

// Returns null if the model has no draft head.
std::unique_ptr<DraftHead> make_draft_head(const moe_draft_head& description, const Parts& parts,
                                           const Borrowed& borrowed);

}  // namespace moe
