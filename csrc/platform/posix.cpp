// Memory, threads and libraries on Linux and macOS.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <cerrno>
#include <cfenv>
#include <csignal>
#include <system_error>

#include "platform/library.h"
#include "platform/memory.h"
#include "platform/thread.h"
#include "support/error.h"
#include "support/redzones.h"

namespace moe::platform {
namespace {

constexpr int kAccess = PROT_READ | PROT_WRITE;
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

Memory::Memory(size_t bytes)
    : bytes_(bytes), mapping_(mmap(nullptr, bytes + kHugePageBytes, kAccess, kPrivate, -1, 0)) {
  if (mapping_ == MAP_FAILED) {
    throw Error(MOE_OUT_OF_MEMORY,
                "the system refused " + std::to_string(bytes) + " bytes: " + last_error());
  }
  data_ = static_cast<uint8_t*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
#ifdef MADV_HUGEPAGE
  // Whole huge pages only: a last, partly used one would be resident without being counted.
  madvise(data_, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
  poison(data_ + bytes, kRedzoneBytes);
}

Memory::~Memory() {
  unpoison(data_, bytes_ + kRedzoneBytes);
  munmap(mapping_, bytes_ + kHugePageBytes);
}

void Memory::discard_from(size_t offset) const noexcept {
  const size_t first = (offset + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  if (first >= bytes_) return;
#ifdef __APPLE__
  // There, madvise leaves the pages resident.
  mmap(data_ + first, bytes_ - first, kAccess, kPrivate | MAP_FIXED, -1, 0);
#else
  madvise(data_ + first, bytes_ - first, MADV_DONTNEED);
#endif
}

void* find_symbol(const char* library, const char* symbol) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* address = handle != nullptr ? dlsym(handle, symbol) : nullptr;
  if (address != nullptr) return address;
  const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe): each thread has its own
  throw Error(MOE_BACKEND_FAILED, reason != nullptr ? reason : library);
}

void prepare_thread(const char* name) noexcept {
#ifdef __APPLE__
  pthread_setname_np(name);
#else
  pthread_setname_np(pthread_self(), name);
#endif
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  std::fesetenv(FE_DFL_ENV);
}

void wake(int64_t socket) noexcept {
  const char byte = 0;
  send(static_cast<int>(socket), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace moe::platform
