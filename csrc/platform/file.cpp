// What reading a file has in common on every system.
#include "platform/file.h"

#include <algorithm>

#include "support/error.h"

namespace moe::platform {
namespace {

Error truncation(const std::string& path, ByteRange range) {
  return {MOE_BAD_FILE, path + ": is truncated: it ends before byte " +
                            std::to_string(range.end()) + "; download it again"};
}

}  // namespace

void File::fail(const char* action, const std::string& cause) const {
  throw Error(MOE_BAD_FILE, path_ + ": cannot be " + action + ": " + cause);
}

const uint8_t* File::read(ByteRange range, uint8_t* buffer) const {
  constexpr size_t kLargestRead = size_t{1} << 30;  // macOS and Windows count bytes in 32 bits
  const size_t unit = direct_ ? kAlignment : 1;
  const size_t skipped = range.offset % unit;
  const size_t needed = skipped + range.bytes;
  const size_t asked = (needed + unit - 1) / unit * unit;
  for (size_t done = 0; done < needed;) {
    // After a short direct read, the block that it ended in is read again.
    const size_t from = done / unit * unit;
    const ByteRange rest{range.offset - skipped + from, std::min(asked - from, kLargestRead)};
    const size_t reached = from + read_some(rest, buffer + from);
    if (reached <= done) throw truncation(path_, range);
    done = reached;
  }
  return buffer + skipped;
}

const uint8_t* File::map(ByteRange range, Mapping& mapping) const {
  mapping.reset();
  if (range.end() > stamp().bytes) throw truncation(path_, range);
  return page_in(range, mapping);
}

}  // namespace moe::platform
