// Files on Linux and macOS.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "platform/file.h"

namespace moe::platform {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

int open_for_reading(const std::string& path, int flags) {
  for (;;) {
    const int handle = open(path.c_str(), O_RDONLY | O_CLOEXEC | flags);
    if (handle >= 0 || errno != EINTR) return handle;
  }
}

}  // namespace

void Mapping::reset() noexcept {
  if (address_ != nullptr) munmap(std::exchange(address_, nullptr), bytes_);
}

File::File(std::string path, bool direct) : path_(std::move(path)) {
  direct_ = direct && open_direct();
  if (!direct_) handle_ = open_for_reading(path_, 0);
  if (handle_ < 0) fail("opened", last_error());
}

File::~File() { close(static_cast<int>(handle_)); }

bool File::open_direct() {
#ifdef O_DIRECT
  const int handle = open_for_reading(path_, O_DIRECT);
  if (handle < 0) return false;
  // Some file systems take the flag and refuse the read, as do disks with larger blocks.
  alignas(kAlignment) uint8_t block[kAlignment];
  const bool works = pread(handle, block, kAlignment, 0) >= 0 || errno != EINVAL;
#else
  const int handle = open_for_reading(path_, 0);
  if (handle < 0) return false;
  const bool works = fcntl(handle, F_NOCACHE, 1) == 0;
#endif
  if (works) {
    handle_ = handle;
  } else {
    close(handle);
  }
  return works;
}

File::Stamp File::stamp() const {
  struct stat status {};
  if (fstat(static_cast<int>(handle_), &status) != 0) fail("read", last_error());
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  // Unsigned, so that a date after 2262 wraps around.
  const uint64_t nanoseconds = static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  return {static_cast<uint64_t>(status.st_size), static_cast<int64_t>(nanoseconds)};
}

size_t File::read_some(ByteRange range, uint8_t* buffer) const {
  for (;;) {
    const ssize_t count =
        pread(static_cast<int>(handle_), buffer, range.bytes, static_cast<off_t>(range.offset));
    if (count >= 0) return count;
    if (errno != EINTR) fail("read", last_error());
  }
}

const uint8_t* File::page_in(ByteRange range, Mapping& mapping) const {
  const size_t skipped = range.offset % sysconf(_SC_PAGESIZE);
  const size_t bytes = skipped + range.bytes;
  void* address = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, static_cast<int>(handle_),
                       static_cast<off_t>(range.offset - skipped));
  if (address == MAP_FAILED) fail("mapped", last_error());
  mapping.address_ = address;
  mapping.bytes_ = bytes;
  madvise(address, bytes, MADV_WILLNEED);
#ifdef MADV_POPULATE_READ
  // This returns an error where touching the pages would raise SIGBUS. Old kernels lack it.
  while (madvise(address, bytes, MADV_POPULATE_READ) != 0 && errno != EINVAL) {
    if (errno != EINTR) fail("paged in", last_error());
  }
#endif
  return static_cast<const uint8_t*>(address) + skipped;
}

void File::expect_random_reads() const {
#ifdef POSIX_FADV_RANDOM
  posix_fadvise(static_cast<int>(handle_), 0, 0, POSIX_FADV_RANDOM);
#else
  fcntl(static_cast<int>(handle_), F_RDAHEAD, 0);
#endif
}

void File::expect(ByteRange range) const {
#ifdef POSIX_FADV_WILLNEED
  posix_fadvise(static_cast<int>(handle_), static_cast<off_t>(range.offset),
                static_cast<off_t>(range.bytes), POSIX_FADV_WILLNEED);
#else
  radvisory advice{static_cast<off_t>(range.offset), static_cast<int>(range.bytes)};
  fcntl(static_cast<int>(handle_), F_RDADVISE, &advice);
#endif
}

void File::forget([[maybe_unused]] ByteRange range) const {
#ifdef POSIX_FADV_DONTNEED
  // Only whole folios are dropped, and one can be as large as a huge page.
  constexpr uint64_t kFolioBytes = uint64_t{2} << 20;
  const uint64_t first = range.offset / kFolioBytes * kFolioBytes;
  const uint64_t end = (range.end() / kFolioBytes + 1) * kFolioBytes;
  posix_fadvise(static_cast<int>(handle_), static_cast<off_t>(first),
                static_cast<off_t>(end - first), POSIX_FADV_DONTNEED);
#endif
}

}  // namespace moe::platform
