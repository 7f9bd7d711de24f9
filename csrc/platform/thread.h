// What the core's threads need from the system.
#pragma once

#include <cstdint>

namespace moe::platform {

// Names the calling thread, leaves signals to the host's threads, and undoes any rounding mode
// or flush-to-zero setting inherited from the host, which would change results.
void prepare_thread(const char* name) noexcept;

// Sends one byte without blocking. A full socket will wake its reader anyway.
void wake(int64_t socket) noexcept;

// One turn of a spin loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace moe::platform
