// AddressSanitizer knows nothing of memory that the core maps and divides itself. These tell it
// which bytes nothing may touch. In any other build they do nothing.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#define MOE_FENCES
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MOE_FENCES
#endif
#endif

#ifdef MOE_FENCES
#include <sanitizer/asan_interface.h>
#endif

namespace moe {

#ifdef MOE_FENCES
// Whole blocks of a disk, so that buffers for direct reads stay aligned.
inline constexpr size_t kFenceBytes = 4096;
inline void fence(const void* first, size_t bytes) { __asan_poison_memory_region(first, bytes); }
inline void unfence(const void* first, size_t bytes) {
  __asan_unpoison_memory_region(first, bytes);
}
#else
inline constexpr size_t kFenceBytes = 0;
inline void fence(const void* /*first*/, size_t /*bytes*/) {}
inline void unfence(const void* /*first*/, size_t /*bytes*/) {}
#endif

}  // namespace moe
