#include "engine/drafting.h"

#include "support/floats.h"

namespace moe {

Drafting::Drafting(const Engine& engine, std::shared_ptr<Model> model,
                   std::shared_ptr<Sequence> source, const moe_draft_request& request,
                   uint64_t ticket)
    : engine_(engine),
      model_(std::move(model)),
      source_(std::move(source)),
      request_(request),
      sampling_(request.sampling, model_->network().vocabulary_size()),
      ticket_(ticket) {
  require(model_->loaded() && model_->network().draft_head() != nullptr &&
              source_->pools() == model_->pools(),
          "the sequence's model has no draft head");
  require(request.length >= 1 && request.latest_token >= 0 &&
              request.latest_token < model_->network().vocabulary_size() && request.count >= 1 &&
              request.count <= MOE_MAX_DRAFT_TOKENS,
          "a draft's length, token or count is out of range");
}

bool Drafting::draw(const Compute& compute, int row, float* logits) {
  const Network& network = model_->network();
  const int vocabulary = network.vocabulary_size();
  const float chance = network.refine_draft(compute, row, history_.back(), logits);
  if (!(chance >= request_.least_chance) || !all_finite(logits, vocabulary)) return false;
  const size_t drawn = history_.size() - request_.length - 1;
  if (request_.logits != nullptr) {
    std::copy_n(logits, vocabulary, request_.logits + drawn * vocabulary);
  }
  const int32_t token = model_->samplers()
                            .front()
                            .draw(compute.kernels, logits, logits, sampling_, history_, {})
                            .chosen.token;
  if (token < 0) return false;
  history_.push_back(token);
  engine_.events()->post({.ticket = ticket_, .kind = MOE_EVENT_DRAFTED, .draw = {{token, chance}}});
  return static_cast<int>(drawn) + 1 < request_.count && !sampling_.stops_at(token);
}

void Drafting::run(const Compute& compute) {
  Network& network = model_->network();
  const DraftHead::Shape& shape = network.draft_head()->shape();
  Sequence sequence(model_->pools());
  sequence.share(*source_, request_.length);
  if (sequence.length() != request_.length) return;
  history_.assign(sequence.tokens().begin(), sequence.tokens().end());
  history_.push_back(request_.latest_token);

  // The head's carried state comes first, and the model's may be a hundred megabytes.
  std::vector<uint8_t> carried(network.head_carried_bytes());
  std::vector<uint8_t> next(carried.size());
  sequence.copy_carried(carried);
  std::vector<int32_t> tokens(shape.rows, shape.filler);
  do {
    tokens.front() = history_.back();
    sequence.begin_aside(tokens, carried.data(), next.data());
    Pass pass{.segments = {{&sequence, sequence.length(), 0, shape.rows, shape.rows, 0}}};
    const Rows& logits = network.draft(compute, pass, *this);
    if (failure_) std::rethrow_exception(failure_);
    for (int row = shape.first_draft_row; row < shape.rows; ++row) {
      if (engine_.stopping() || !draw(compute, row, logits[row])) return;
    }
    sequence.commit();
    carried.swap(next);
  } while (shape.chains);
}

}  // namespace moe
