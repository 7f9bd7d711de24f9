// Files on Windows 10 and later.
#include <windows.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "platform/file.h"
#include "platform/windows_text.h"

namespace moe::platform {
namespace {

using OwnedHandle = std::unique_ptr<void, decltype(&CloseHandle)>;

HANDLE as_handle(intptr_t handle) {
  return reinterpret_cast<HANDLE>(handle);  // NOLINT(performance-no-int-to-ptr)
}

DWORD high_half(uint64_t value) { return static_cast<DWORD>(value >> 32); }
DWORD low_half(uint64_t value) { return static_cast<DWORD>(value); }
uint64_t from_halves(DWORD high, DWORD low) { return uint64_t{high} << 32 | low; }

// The form of a path that may be longer than 260 characters, as those of the Hub's cache are.
// Empty, with the last error set, if there is none.
std::wstring extended_path(const std::string& path) {
  constexpr DWORD kLongest = 32768;
  std::wstring wide = to_wide(path);
  if (wide.empty() || wide.starts_with(LR"(\\?\)")) return wide;
  std::wstring full(kLongest, 0);
  const DWORD length = GetFullPathNameW(wide.c_str(), kLongest, full.data(), nullptr);
  if (length >= kLongest) SetLastError(ERROR_FILENAME_EXCED_RANGE);
  full.resize(length < kLongest ? length : 0);
  if (full.empty() || full.starts_with(LR"(\\.\)")) return full;
  return full.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + full.substr(1) : LR"(\\?\)" + full;
}

// Overlapped, or Windows would make the threads that read take turns. Others may write, rename
// and delete the file meanwhile, as on other systems.
intptr_t open_for_reading(const std::string& path, DWORD flags) {
  const std::wstring name = extended_path(path);
  if (name.empty()) return -1;
  constexpr DWORD kShared = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
  return reinterpret_cast<intptr_t>(CreateFileW(name.c_str(), GENERIC_READ, kShared, nullptr,
                                                OPEN_EXISTING, FILE_FLAG_OVERLAPPED | flags,
                                                nullptr));
}

// Returns how many bytes came, or -1 with the last error set.
int64_t read_at(HANDLE file, ByteRange range, uint8_t* buffer) {
  // An event of its own, because the handle is signalled by any thread's read.
  OwnedHandle done(CreateEventW(nullptr, TRUE, FALSE, nullptr), CloseHandle);
  if (done == nullptr) return -1;
  OVERLAPPED request{};
  request.Offset = low_half(range.offset);
  request.OffsetHigh = high_half(range.offset);
  request.hEvent = done.get();
  DWORD count = 0;
  const bool started = ReadFile(file, buffer, low_half(range.bytes), nullptr, &request) != 0 ||
                       GetLastError() == ERROR_IO_PENDING;
  if (started && GetOverlappedResult(file, &request, &count, TRUE) != 0) return count;
  const DWORD cause = GetLastError();
  done.reset();
  SetLastError(cause);
  return cause == ERROR_HANDLE_EOF ? 0 : -1;
}

struct View {
  void* address;  // null, with the last error set, if it could not be made
  size_t skipped;
};

// Maps a range and starts to read it. No section is kept, as one bars others from shortening or
// replacing the file.
View prefetched_view(HANDLE file, ByteRange range) {
  SYSTEM_INFO system;
  GetSystemInfo(&system);
  const size_t skipped = range.offset % system.dwAllocationGranularity;
  HANDLE section = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (section == nullptr) return {nullptr, 0};
  const uint64_t first = range.offset - skipped;
  void* address = MapViewOfFile(section, FILE_MAP_READ, high_half(first), low_half(first),
                                skipped + range.bytes);
  const DWORD cause = GetLastError();
  CloseHandle(section);
  if (address != nullptr) {
    WIN32_MEMORY_RANGE_ENTRY wanted{static_cast<uint8_t*>(address) + skipped, range.bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &wanted, 0);
  }
  SetLastError(cause);
  return {address, skipped};
}

}  // namespace

void Mapping::reset() noexcept {
  if (address_ != nullptr) UnmapViewOfFile(std::exchange(address_, nullptr));
}

File::File(std::string path, bool direct) : path_(std::move(path)) {
  direct_ = direct && open_direct();
  if (!direct_) handle_ = open_for_reading(path_, 0);
  if (handle_ == -1) fail("opened", last_error());
}

File::~File() { CloseHandle(as_handle(handle_)); }

bool File::open_direct() {
  const intptr_t handle = open_for_reading(path_, FILE_FLAG_NO_BUFFERING);
  if (handle == -1) return false;
  // Disks with larger sectors take the flag and refuse the read.
  alignas(kAlignment) uint8_t block[kAlignment];
  const bool works = read_at(as_handle(handle), {0, kAlignment}, block) >= 0 ||
                     GetLastError() != ERROR_INVALID_PARAMETER;
  if (works) {
    handle_ = handle;
  } else {
    CloseHandle(as_handle(handle));
  }
  return works;
}

File::Stamp File::stamp() const {
  BY_HANDLE_FILE_INFORMATION status;
  if (GetFileInformationByHandle(as_handle(handle_), &status) == 0) fail("read", last_error());
  constexpr uint64_t kTicksBefore1970 = 116'444'736'000'000'000;
  constexpr uint64_t kNanosecondsPerTick = 100;
  const FILETIME& time = status.ftLastWriteTime;
  const uint64_t ticks = from_halves(time.dwHighDateTime, time.dwLowDateTime) - kTicksBefore1970;
  return {from_halves(status.nFileSizeHigh, status.nFileSizeLow),
          static_cast<int64_t>(ticks * kNanosecondsPerTick)};
}

size_t File::read_some(ByteRange range, uint8_t* buffer) const {
  const int64_t count = read_at(as_handle(handle_), range, buffer);
  if (count < 0) fail("read", last_error());
  return count;
}

const uint8_t* File::page_in(ByteRange range, Mapping& mapping) const {
  const View view = prefetched_view(as_handle(handle_), range);
  if (view.address == nullptr) fail("mapped", last_error());
  mapping.address_ = view.address;
  mapping.bytes_ = view.skipped + range.bytes;
  const uint8_t* data = static_cast<const uint8_t*>(view.address) + view.skipped;
  // This returns an error where touching the pages would raise an exception.
  std::array<uint8_t, size_t{64} << 10> sink;
  for (size_t done = 0; done < range.bytes; done += sink.size()) {
    const size_t bytes = std::min(sink.size(), range.bytes - done);
    if (ReadProcessMemory(GetCurrentProcess(), data + done, sink.data(), bytes, nullptr) == 0) {
      fail("paged in", last_error());
    }
  }
  return data;
}

// Windows reads ahead only of reads that follow a pattern. Its flag for random access would also
// keep what was read in the system's working set.
void File::expect_random_reads() const {}

void File::expect(ByteRange range) const {
  // The pages go on into the cache without their view.
  const View view = prefetched_view(as_handle(handle_), range);
  if (view.address != nullptr) UnmapViewOfFile(view.address);
}

// Windows gives no way to drop the pages of a file that is open.
void File::forget(ByteRange /*range*/) const {}

}  // namespace moe::platform
