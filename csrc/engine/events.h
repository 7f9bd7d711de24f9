// The queue through which everything slow reports to the host.
#pragma once

#include <array>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "moe.h"

namespace moe {

// A drawn token, and what the host asked to know about its rivals.
struct Draw {
  moe_choice chosen{-1, 0};
  int top_count = 0;
  std::array<moe_choice, MOE_MAX_TOP_LOGPROBS> top{};
};

struct Event {
  uint64_t ticket;
  moe_event_kind kind;
  int entry = -1;
  uint64_t count = 0;
  Draw draw{};
  moe_checkpoints checkpoints{};
  int paged_length = 0;
  float seconds = 0;
  moe_status status = MOE_OK;
  std::string message{};
};

class Events {
 public:
  explicit Events(int64_t wake_socket);

  // Wakes the host only if it had taken everything, so it must poll until nothing is left.
  void post(Event event);
  // Reports the end of a ticket, with its failure if it has one.
  void finish(uint64_t ticket, const std::exception_ptr& failure = nullptr) noexcept;
  bool poll(moe_event& event);
  // After this, nothing touches the socket.
  void disconnect();

 private:
  std::mutex mutex_;
  std::vector<Event> queue_;  // keeps its capacity, so that steady decoding allocates nothing
  size_t taken_ = 0;
  int64_t wake_socket_;
};

}  // namespace moe
