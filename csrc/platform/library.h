// Shared libraries that the system may or may not have.
#pragma once

namespace moe::platform {

// The library stays loaded for good, since it may have started threads. Throws with the system's
// reason if the library or the symbol is missing.
void* find_symbol(const char* library, const char* symbol);

}  // namespace moe::platform
