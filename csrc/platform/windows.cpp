// Memory, threads and libraries on Windows 10 and later.
#include <windows.h>
#include <winsock2.h>

#include <algorithm>
#include <array>
#include <cfloat>

#include "platform/library.h"
#include "platform/memory.h"
#include "platform/thread.h"
#include "platform/windows_text.h"
#include "support/error.h"

namespace moe::platform {
namespace {

// While it lives, a damaged library gives an error and not a dialog box.
class NoDialogs {
 public:
  NoDialogs() { SetThreadErrorMode(SEM_FAILCRITICALERRORS, &before_); }
  ~NoDialogs() { SetThreadErrorMode(before_, nullptr); }
  NoDialogs(const NoDialogs&) = delete;
  NoDialogs& operator=(const NoDialogs&) = delete;

 private:
  DWORD before_ = 0;
};

void* address_in(HMODULE library, const char* symbol) {
  return library != nullptr ? reinterpret_cast<void*>(GetProcAddress(library, symbol)) : nullptr;
}

}  // namespace

// Large pages need a privilege that users lack, and could never be given back.
Memory::Memory(size_t bytes)
    : bytes_(bytes),
      mapping_(VirtualAlloc(nullptr, std::max<size_t>(bytes, 1), MEM_RESERVE | MEM_COMMIT,
                            PAGE_READWRITE)),
      data_(static_cast<uint8_t*>(mapping_)) {
  if (mapping_ == nullptr) {
    const std::string cause = last_error();
    throw Error(MOE_OUT_OF_MEMORY,
                "the system refused " + std::to_string(bytes) + " bytes: " + cause);
  }
}

Memory::~Memory() { VirtualFree(mapping_, 0, MEM_RELEASE); }

void Memory::discard_from(size_t offset) const noexcept {
  const size_t first = (offset + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  if (first >= bytes_) return;
  // The pages stay committed, since committing them again could fail. Unlocking pages that are
  // not locked is how they are taken out of the working set.
  VirtualAlloc(data_ + first, bytes_ - first, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(data_ + first, bytes_ - first);
}

void* find_symbol(const char* library, const char* symbol) {
  const NoDialogs quiet;
  const std::wstring name = to_wide(library);
  // Not from the working folder, where a download could have put one.
  HMODULE handle = LoadLibraryExW(name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  if (void* address = address_in(handle, symbol)) return address;
  const std::string cause = last_error();
  throw Error(MOE_BACKEND_FAILED, std::string(library) + ": " + symbol + ": " + cause);
}

// Ctrl-C needs no care: Windows starts a thread of its own for it.
void prepare_thread(const char* name) noexcept {
  using SetName = HRESULT(WINAPI*)(HANDLE, const wchar_t*);
  // Early releases of Windows 10 lack it.
  void* set_name = address_in(GetModuleHandleW(L"kernelbase.dll"), "SetThreadDescription");
  std::array<wchar_t, 32> wide{};
  if (set_name != nullptr &&
      MultiByteToWideChar(CP_UTF8, 0, name, -1, wide.data(), wide.size()) > 0) {
    reinterpret_cast<SetName>(set_name)(GetCurrentThread(), wide.data());
  }
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, nullptr);
  // MinGW's fesetenv(FE_DFL_ENV) leaves the vector unit's modes as they are.
  _controlfp(_RC_NEAR | _DN_SAVE | _MCW_EM, _MCW_RC | _MCW_DN | _MCW_EM);
}

void wake(int64_t socket) noexcept {
  const auto handle = static_cast<SOCKET>(socket);
  // `send` has no flag for not blocking. And a socket pair is TCP here, which would hold a byte
  // back until the one before it is acknowledged.
  u_long enabled = 1;
  ioctlsocket(handle, FIONBIO, &enabled);
  setsockopt(handle, IPPROTO_TCP, TCP_NODELAY, reinterpret_cast<const char*>(&enabled),
             sizeof enabled);
  const char byte = 0;
  send(handle, &byte, 1, 0);
}

}  // namespace moe::platform
