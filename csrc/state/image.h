// A sequence's state as one run of bytes, for a file. It is made and dropped on the engine thread,
// and in between any one thread may read or write it.
//
// The bytes are the pages, the window pages and the snapshots, in order. The outline says which
// there are. Both suit only the build and model that made them.
#pragma once

#include "state/sequence.h"

namespace moe {

class Image {
 public:
  // Of the state of `source`, up to its last checkpoint within `length`.
  Image(const Sequence& source, int length);
  // Gives `target` the tokens and the memory of an image with this outline, to be written. The
  // whole pages that it has of these tokens stay, and are not among the bytes.
  Image(Sequence& target, std::span<const int32_t> tokens, std::span<const int32_t> outline);
  ~Image() { --sequence_.pools_->open_images; }
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;

  const Sequence& sequence() const { return sequence_; }
  std::span<const int32_t> outline() const { return outline_; }
  uint64_t bytes() const { return pieces_.empty() ? 0 : pieces_.back().end; }
  void read(uint64_t offset, std::span<uint8_t> bytes) const;
  void write(uint64_t offset, std::span<const uint8_t> bytes) const;

 private:
  struct Piece {
    uint8_t* bytes;
    uint64_t first;
    uint64_t end;
    int page;  // -1 for a snapshot
    bool window;
  };

  void take_memory(const Sequence& target, std::span<const int32_t> tokens);
  void list_pieces();
  template <class Body>
  void for_pieces(uint64_t offset, size_t bytes, const Body& body) const;

  Sequence sequence_;
  bool writable_;
  int kept_pages_ = 0;
  // The length, the landmarks, a count of snapshots and their lengths, the window pages' numbers.
  std::vector<int32_t> outline_;
  std::vector<Piece> pieces_;
};

}  // namespace moe
