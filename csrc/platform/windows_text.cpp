#include "platform/windows_text.h"

#include <windows.h>

#include <array>
#include <string_view>

namespace moe::platform {

std::wstring to_wide(const std::string& text) {
  std::wstring wide(text.size(), 0);  // never more units than bytes
  const auto size = static_cast<int>(text.size());
  wide.resize(
      MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text.data(), size, wide.data(), size));
  return wide;
}

// std::system_category would answer in the local code page.
std::string last_error() {
  const DWORD code = GetLastError();
  std::array<wchar_t, 512> buffer{};
  constexpr DWORD kOneLine =
      FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  std::wstring_view wide(buffer.data(), FormatMessageW(kOneLine, nullptr, code, 0, buffer.data(),
                                                       buffer.size(), nullptr));
  wide = wide.substr(0, wide.find_last_not_of(L". \r\n") + 1);
  std::string text(3 * wide.size(), 0);
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()),
                                  text.data(), static_cast<int>(text.size()), nullptr, nullptr));
  return text.empty() ? "Windows error " + std::to_string(code) : text;
}

}  // namespace moe::platform
