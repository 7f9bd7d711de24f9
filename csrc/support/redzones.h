// AddressSanitizer knows nothing of memory that the core maps and divides itself. Poisoned redzones
// between the pieces let it see overruns there. Other builds have no redzones.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#define MOE_REDZONES
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MOE_REDZONES
#endif
#endif

#ifdef MOE_REDZONES
#include <sanitizer/asan_interface.h>
#endif

namespace moe {

#ifdef MOE_REDZONES
// Whole blocks of a disk, so that buffers for direct reads stay aligned.
inline constexpr size_t kRedzoneBytes = 4096;
inline void poison(const void* first, size_t bytes) { __asan_poison_memory_region(first, bytes); }
inline void unpoison(const void* first, size_t bytes) {
  __asan_unpoison_memory_region(first, bytes);
}
#else
inline constexpr size_t kRedzoneBytes = 0;
inline void poison(const void* /*first*/, size_t /*bytes*/) {}
inline void unpoison(const void* /*first*/, size_t /*bytes*/) {}
#endif

}  // namespace moe
