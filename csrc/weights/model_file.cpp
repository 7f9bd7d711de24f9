#include "weights/model_file.h"

#include <algorithm>
#include <string_view>

#include "support/error.h"

namespace moe {

using platform::File;

moe_io ModelFile::open(moe_io io, bool random_reads) {
  io_ = io;
  random_reads_ = random_reads;
  const bool direct = reopen()->file.direct();
  return io == MOE_IO_DIRECT && !direct ? MOE_IO_BUFFERED : io;
}

std::shared_ptr<const ModelFile::Opened> ModelFile::current() {
  const std::lock_guard lock(mutex_);
  return opened_;
}

std::shared_ptr<const ModelFile::Opened> ModelFile::reopen() {
  auto opened = std::make_shared<const Opened>(path_, io_ == MOE_IO_DIRECT);
  if (random_reads_) opened->file.expect_random_reads();
  check_identity(*opened);
  const std::lock_guard lock(mutex_);
  return opened_ = opened;
}

// The rest of a truncated file may still be read, but only if samples beyond its header match:
// another model of the same shape has the same header.
void ModelFile::check_identity(const Opened& opened) {
  const uint64_t bytes = first_bytes_.value_or(opened.stamp.bytes);
  bool same = opened.stamp.bytes <= bytes;
  for (int sample = 0; same && sample < kSamples; ++sample) {
    const uint64_t last = bytes - std::min<uint64_t>(bytes, File::kAlignment);
    const uint64_t offset = last * sample / (kSamples - 1);
    const ByteRange range{offset, std::min<size_t>(File::kAlignment, bytes - offset)};
    if (range.end() > opened.stamp.bytes) {
      if (sample > 1) break;
      throw Error(MOE_BAD_FILE, path_ + ": is truncated; put the whole file back");
    }
    alignas(File::kAlignment) uint8_t buffer[File::buffer_bytes(File::kAlignment)];
    const auto* data = reinterpret_cast<const char*>(opened.file.read(range, buffer));
    const size_t hash = std::hash<std::string_view>()({data, range.bytes});
    if (!first_bytes_) sample_hashes_[sample] = hash;
    same = hash == sample_hashes_[sample];
  }
  if (!same) {
    throw Error(MOE_BAD_FILE, path_ +
                                  ": is not the file that was loaded; put that one back, or "
                                  "load the model again");
  }
  if (!first_bytes_) first_bytes_ = bytes;
}

const uint8_t* ModelFile::fetch(ByteRange range, ReadBuffer& buffer) {
  const auto read = [&](const File& file) {
    return io_ == MOE_IO_MMAP ? file.map(range, buffer.mapping) : file.read(range, buffer.memory);
  };
  const uint8_t* bytes = nullptr;
  try {
    const std::shared_ptr<const Opened> opened = current();
    const uint8_t* unchecked = read(opened->file);
    if (opened->file.stamp() == opened->stamp) bytes = unchecked;
  } catch (const Error&) {
    // The second try reports it, if it lasts.
  }
  if (bytes == nullptr) bytes = read(reopen()->file);
  bytes_fetched_ += range.bytes;
  return bytes;
}

moe_io open_all(ModelFiles& files, moe_io io, bool random_reads) {
  bool granted = false;
  for (ModelFile& file : files) granted |= file.open(io, random_reads) == io;
  return granted ? io : MOE_IO_BUFFERED;
}

}  // namespace moe
