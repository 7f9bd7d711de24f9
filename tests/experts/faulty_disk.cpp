// Preloaded, this makes pread as slow or as awkward as a test asks, through `faulty_disk`.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

struct FaultyDisk {
  std::atomic<long> reads;
  std::atomic<long> delay_microseconds;
  std::atomic<long> most_bytes;
  std::atomic<long> interrupt_every;
  std::atomic<long> refuse_direct;
  std::atomic<long> fail_from_offset;
  std::atomic<long> buffered_delay_microseconds;
  std::atomic<long> delayed_now;
};

FaultyDisk faulty_disk;

extern "C" ssize_t pread(int handle, void* buffer, size_t bytes, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pread)>(dlsym(RTLD_NEXT, "pread"));
  const auto fail = [](int cause) {
    errno = cause;
    return -1;
  };
  FaultyDisk& disk = faulty_disk;
  const long number = ++disk.reads;
  const bool direct = (fcntl(handle, F_GETFL) & O_DIRECT) != 0;
  if (const long delay =
          disk.delay_microseconds + (direct ? 0 : disk.buffered_delay_microseconds.load())) {
    ++disk.delayed_now;
    usleep(delay);
    --disk.delayed_now;
  }
  if (const long every = disk.interrupt_every; every > 0 && number % every == 0) return fail(EINTR);
  if (direct && disk.refuse_direct != 0) return fail(EINVAL);
  if (const long from = disk.fail_from_offset; from > 0 && offset >= from) return fail(EIO);
  const ssize_t count = real(handle, buffer, bytes, offset);
  const long most = disk.most_bytes;
  return most > 0 ? std::min<ssize_t>(count, most) : count;
}
