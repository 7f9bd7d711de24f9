#include "state/image.h"

#include <algorithm>
#include <functional>

#include "support/error.h"

namespace moe {
namespace {

constexpr size_t kOutlineHead = 3 + MOE_MARKS;

bool rises_within(std::span<const int32_t> values, int least, int most) {
  return std::adjacent_find(values.begin(), values.end(), std::greater_equal<>()) == values.end() &&
         (values.empty() || (values.front() >= least && values.back() <= most));
}

}  // namespace

Image::Image(const Sequence& source, int length) : sequence_(source.pools_), writable_(false) {
  StatePools& pools = *source.pools_;
  for (const auto& snapshot : source.snapshots_) {
    if (snapshot.length > length) break;
    for (StateHolder* holder : pools.holders) holder->write_back(snapshot.bytes);
  }
  sequence_.share(source, length);
  std::erase_if(sequence_.snapshots_, [&](const auto& snapshot) {
    const bool is_lost = pools.has_lost(snapshot.bytes);
    if (is_lost) pools.carried.give_back(snapshot.bytes);
    return is_lost;
  });
  const Landmarks& landmarks = sequence_.landmarks_;
  outline_ = {sequence_.length_, landmarks.prompt_length};
  outline_.insert(outline_.end(), landmarks.marks.begin(), landmarks.marks.end());
  outline_.push_back(static_cast<int32_t>(sequence_.snapshots_.size()));
  for (const auto& snapshot : sequence_.snapshots_) outline_.push_back(snapshot.length);
  const auto window_pages = sequence_.pages(true);
  for (size_t page = 0; page < window_pages.size(); ++page) {
    if (window_pages[page] != nullptr) outline_.push_back(static_cast<int32_t>(page));
  }
  list_pieces();
}

Image::Image(Sequence& target, std::span<const int32_t> tokens, std::span<const int32_t> outline)
    : sequence_(target.pools_), writable_(true), outline_(outline.begin(), outline.end()) {
  take_memory(target, tokens);
  target.share(sequence_, sequence_.length_);
  list_pieces();
}

void Image::take_memory(const Sequence& target, std::span<const int32_t> tokens) {
  constexpr const char* kUnsound = "the outline of the state is unsound";
  StatePools& pools = *sequence_.pools_;
  require(outline_.size() >= kOutlineHead, kUnsound);
  const int length = outline_[0];
  const auto rest = std::span(outline_).subspan(kOutlineHead);
  const auto count = static_cast<size_t>(outline_[kOutlineHead - 1]);
  require(rises_within({&length, 1}, 1, static_cast<int>(tokens.size())) && count <= rest.size() &&
              *std::min_element(outline_.begin(), outline_.end()) >= 0,
          kUnsound);
  const auto pages = static_cast<int>(pages_for(length));
  const int paged = pools.layout.page_bytes() > 0 ? pages : 0;
  const int windowed = pools.layout.window() > 0 ? pages : 0;
  require(rises_within(rest.first(count), 1, pools.layout.carried_bytes() > 0 ? length : 0) &&
              rises_within(rest.subspan(count), 0, windowed - 1),
          kUnsound);

  sequence_.tokens_.assign(tokens.begin(), tokens.begin() + length);
  sequence_.landmarks_.prompt_length = outline_[1];
  std::copy_n(&outline_[2], MOE_MARKS, sequence_.landmarks_.marks.begin());
  sequence_.snapshots_.reserve(count);
  for (const int at : rest.first(count)) sequence_.snapshots_.push_back({at, pools.carried.take()});
  sequence_.window_pages_.resize(windowed);
  for (const int page : rest.subspan(count)) sequence_.window_pages_.own(page);
  const auto held = target.tokens().first(std::min(target.length(), length));
  const auto common = std::mismatch(held.begin(), held.end(), tokens.begin()).first - held.begin();
  kept_pages_ = std::min(paged, static_cast<int>(common / kernels::kPageTokens));
  sequence_.pages_.share(target.pages_, kept_pages_);
  sequence_.pages_.resize(paged);
  for (int page = kept_pages_; page < paged; ++page) sequence_.pages_.own(page);
  sequence_.length_ = length;
  require(sequence_.is_checkpoint(length), kUnsound);
}

void Image::list_pieces() {
  StatePools& pools = *sequence_.pools_;
  const auto add = [&](uint8_t* piece, const PagePool& pool, int page) {
    if (piece == nullptr) return;
    pieces_.push_back(
        {piece, bytes(), bytes() + pool.page_bytes(), page, &pool == &pools.window_pages});
  };
  for (const bool window : {false, true}) {
    int page = window ? 0 : kept_pages_;
    for (uint8_t* piece : sequence_.pages(window).subspan(page)) {
      add(piece, window ? pools.window_pages : pools.pages, page++);
    }
  }
  for (const auto& snapshot : sequence_.snapshots_) add(snapshot.bytes, pools.carried, -1);
  ++pools.open_images;
}

// Calls body(piece, first byte within it, count, bytes before) for each part of the range.
template <class Body>
void Image::for_pieces(uint64_t offset, size_t bytes, const Body& body) const {
  require(offset <= this->bytes() && bytes <= this->bytes() - offset, "the state has fewer bytes");
  auto piece = std::partition_point(pieces_.begin(), pieces_.end(),
                                    [&](const Piece& earlier) { return earlier.end <= offset; });
  for (size_t done = 0; done < bytes; ++piece) {
    const size_t count = std::min<uint64_t>(bytes - done, piece->end - (offset + done));
    body(*piece, offset + done - piece->first, count, done);
    done += count;
  }
}

// The rest of a page may be another session's, and a pass may even be writing to it.
void Image::read(uint64_t offset, std::span<uint8_t> bytes) const {
  const StateLayout& layout = sequence_.pools_->layout;
  for_pieces(offset, bytes.size(), [&](const Piece& piece, size_t first, size_t count, size_t at) {
    const auto copy = [&](size_t begin, size_t end) {
      begin = std::max(begin, first);
      end = std::min(end, first + count);
      if (begin < end)
        std::copy(piece.bytes + begin, piece.bytes + end, &bytes[at + begin - first]);
    };
    if (piece.page < 0) {
      copy(first, first + count);
    } else {
      std::fill_n(&bytes[at], count, 0);
      layout.for_filled_bytes(piece.window, piece.page, sequence_.length_, copy);
    }
  });
}

void Image::write(uint64_t offset, std::span<const uint8_t> bytes) const {
  require(writable_, "the state is in use");
  for_pieces(offset, bytes.size(), [&](const Piece& piece, size_t first, size_t count, size_t at) {
    std::copy_n(&bytes[at], count, piece.bytes + first);
  });
}

}  // namespace moe
