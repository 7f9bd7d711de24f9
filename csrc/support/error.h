// The one exception of the core. It never crosses the ABI: it becomes a status and a message.
#pragma once

#include <algorithm>
#include <exception>
#include <new>
#include <string>
#include <utility>

#include "moe.h"

namespace moe {

class Error : public std::exception {
 public:
  Error(moe_status status, std::string message) : status_(status), message_(std::move(message)) {}

  moe_status status() const noexcept { return status_; }
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  moe_status status_;
  std::string message_;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(MOE_BAD_ARGUMENT, message);
}

// A string field of the ABI, which may fill its array with no terminator.
template <size_t Size>
std::string text_of(const char (&field)[Size]) {
  return {field, std::find(field, field + Size, 0)};
}

// Copies as much of `text` as fits.
inline void set_message(moe_message& message, const char* text) noexcept {
  size_t length = 0;
  for (; text[length] != 0 && length + 1 < sizeof message.text; ++length) {
    message.text[length] = text[length];
  }
  message.text[length] = 0;
}

// Runs `body`, and turns whatever it throws into a status and a message.
template <class Body>
moe_status guarded(moe_message& message, Body&& body) noexcept {
  try {
    body();
    return MOE_OK;
  } catch (const Error& error) {
    set_message(message, error.what());
    return error.status();
  } catch (const std::bad_alloc&) {
    set_message(message, "the system is out of memory");
    return MOE_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    set_message(message, error.what());
    return MOE_BACKEND_FAILED;
  }
}

// Turns an exception that was caught earlier into a status and a message. Null gives MOE_OK.
inline moe_status explain(const std::exception_ptr& failure, moe_message& message) noexcept {
  return guarded(message, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace moe
