// Files, memory and threads on Linux and macOS.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <csignal>
#include <system_error>
#include <utility>

#include "platform/file.h"
#include "platform/memory.h"
#include "platform/thread.h"
#include "support/error.h"

namespace moe::platform {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

File::File(std::string path)
    : path_(std::move(path)), handle_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (handle_ < 0) throw Error(MOE_BAD_FILE, path_ + ": cannot be opened: " + last_error());
}

File::~File() { close(static_cast<int>(handle_)); }

void File::read(uint64_t offset, size_t bytes, uint8_t* destination) const {
  constexpr size_t kLargestRead = size_t{1} << 30;  // macOS refuses more than 2 GiB
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(static_cast<int>(handle_), destination + done, std::min(bytes - done, kLargestRead),
              static_cast<off_t>(offset + done));
    if (count == 0) {
      throw Error(MOE_BAD_FILE, path_ + ": is truncated: it ends before byte " +
                                    std::to_string(offset + bytes) + "; download it again");
    }
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      throw Error(MOE_BAD_FILE, path_ + ": cannot be read: " + last_error());
    }
  }
}

Memory::Memory(size_t bytes)
    : mapped_bytes_(bytes + kHugePageBytes),
      mapping_(mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                    0)) {
  if (mapping_ == MAP_FAILED) {
    throw Error(MOE_OUT_OF_MEMORY,
                "the system refused " + std::to_string(bytes) + " bytes: " + last_error());
  }
  data_ = static_cast<uint8_t*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
#ifdef MADV_HUGEPAGE
  // Whole huge pages only: a last, partly used one would be resident without being counted.
  madvise(data_, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { munmap(mapping_, mapped_bytes_); }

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
