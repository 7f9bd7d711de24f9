// Between the core's UTF-8 and the UTF-16 of Windows.
#pragma once

#include <string>

namespace moe::platform {

// Empty, with the thread's last error set, if `text` is not UTF-8.
std::wstring to_wide(const std::string& text);

// The system's words for the calling thread's last error.
std::string last_error();

}  // namespace moe::platform
