// The tokens of one sequence and the state that caches them, at absolute positions.
//
// Changes are transactions. `begin` makes room past the committed length, a pass writes there,
// and only `commit` makes it count, so dropping a pass at any layer needs no undoing. Carried
// state is no exception: a pass reads one snapshot of it and writes others, and never changes one.
//
// A checkpoint is a length from which the sequence can go on: it has a snapshot, and its windows
// still have their pages. They are kept where sequences tend to be cut: one token back, a little
// before the end, a little before the end of the last prompt, and at wide regular intervals.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "state/page_pool.h"

namespace moe {

// Staged positions, and the snapshots of carried state before and after them.
struct Stretch {
  int first_position;
  int end_position;
  const uint8_t* from;
  uint8_t* to;
};

class Sequence {
 public:
  // The most that it holds apart from regular checkpoints, windows and staged positions.
  static constexpr int kRecentSnapshots = 6;
  static constexpr int kRecentPages = 4;

  explicit Sequence(std::shared_ptr<StatePools> pools) : pools_(std::move(pools)) {}
  ~Sequence() { cut_back(0); }
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  // Goes to the last checkpoint within `length`, which is any length if all state is in pages.
  // Drops what was staged.
  void cut_back(int length) noexcept;
  void begin(std::span<const int32_t> tokens, int prompt_length);
  void commit() noexcept;

  bool uses(const StatePools& pools) const { return pools_.get() == &pools; }
  int length() const { return length_; }
  // Staged tokens included.
  std::span<const int32_t> tokens() const { return tokens_; }
  // Window pages that were let go are null.
  std::span<uint8_t* const> pages(bool window) const { return window ? window_pages_ : pages_; }
  // Together they cover the staged positions.
  std::span<const Stretch> stretches() const { return stretches_; }

 private:
  struct Snapshot {
    int length;
    uint8_t* bytes;
  };

  bool is_checkpoint(int length) const;
  bool keeps(int length) const;
  uint8_t* drop_snapshots(bool keep_spare) noexcept;
  void drop_window_pages() noexcept;
  void stage_snapshots();

  std::shared_ptr<StatePools> pools_;
  std::vector<int32_t> tokens_;
  std::vector<uint8_t*> pages_;
  std::vector<uint8_t*> window_pages_;
  std::vector<Snapshot> snapshots_;  // by rising length
  std::vector<Stretch> stretches_;
  int length_ = 0;
  int prompt_length_ = 0;
};

}  // namespace moe
