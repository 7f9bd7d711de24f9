#include "engine/events.h"

#include <algorithm>

#include "platform/thread.h"
#include "support/error.h"

namespace moe {

Events::Events(int64_t wake_socket) : wake_socket_(wake_socket) { queue_.reserve(256); }

void Events::post(Event event) {
  const std::lock_guard lock(mutex_);
  queue_.push_back(std::move(event));
  if (queue_.size() == 1 && wake_socket_ >= 0) platform::wake(wake_socket_);
}

void Events::finish(uint64_t ticket, const std::exception_ptr& failure) noexcept {
  moe_message message;
  const moe_status status = explain(failure, message);
  moe_message ignored;
  guarded(ignored, [&] {
    if (status != MOE_OK) {
      post({.ticket = ticket, .kind = MOE_EVENT_FAILED, .status = status, .message = message.text});
    }
    post({.ticket = ticket, .kind = MOE_EVENT_DONE});
  });
}

bool Events::poll(moe_event& event) {
  const std::lock_guard lock(mutex_);
  if (queue_.empty()) return false;
  const Event& next = queue_[taken_];
  event.ticket = next.ticket;
  event.kind = next.kind;
  event.status = next.status;
  event.entry = next.entry;
  event.count = next.count;
  event.checkpoints = next.checkpoints;
  event.paged_length = next.paged_length;
  event.seconds = next.seconds;
  event.chosen = next.draw.chosen;
  event.top_count = next.draw.top_count;
  std::copy_n(next.draw.top.begin(), next.draw.top_count, event.top);
  set_message(event.message, next.message.c_str());
  if (++taken_ == queue_.size()) {
    queue_.clear();
    taken_ = 0;
  }
  return true;
}

void Events::disconnect() {
  const std::lock_guard lock(mutex_);
  wake_socket_ = -1;
}

}  // namespace moe
