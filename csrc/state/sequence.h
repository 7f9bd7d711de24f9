// The tokens of one sequence and the state that caches them, at absolute positions.
//
// Changes are transactions. `begin` makes room past the committed length, a pass writes there,
// and only `commit` makes it count, so dropping a pass at any layer needs no undoing. Carried
// state is no exception: a pass reads one snapshot of it and writes others, and never changes one.
// So sequences share snapshots and full pages freely, and copy a partly filled page to go on in it.
//
// A checkpoint is a length from which the sequence can go on: it has a snapshot, and its windows
// still have their pages. They are kept where sequences tend to be cut: one token back, a little
// before the end, a little before the end of the last prompt, at wide regular intervals, and at
// the host's marks.
#pragma once

#include <array>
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

// What the host knows of a sequence's text; moe_entry explains them.
struct Landmarks {
  int prompt_length = 0;
  std::array<int, MOE_MARKS> marks{};

  bool operator==(const Landmarks&) const = default;
};

class Sequence {
 public:
  // The most that it holds apart from regular checkpoints, marks, windows and staged positions.
  static constexpr int kRecentSnapshots = 6;
  static constexpr int kRecentPages = 4;

  // An upper bound on what `begin` takes, over all the passes of this growth.
  static moe_state_bytes measure(const StateLayout& layout, const moe_growth& growth);

  explicit Sequence(std::shared_ptr<StatePools> pools);
  ~Sequence() { cut_back(0); }
  Sequence(const Sequence&) = delete;
  Sequence& operator=(const Sequence&) = delete;

  // Goes to the last checkpoint within `length`, which is any length if all state is in pages.
  // Drops what was staged.
  void cut_back(int length) noexcept;
  // Becomes what `source` would be if it were cut back to `length`.
  void share(const Sequence& source, int length);
  // The last `drafts` of the tokens may be taken back. It also takes the pages up to
  // `whole_length`, so that a prompt that cannot fit wastes no work.
  void begin(std::span<const int32_t> tokens, int drafts, const Landmarks& landmarks,
             int whole_length);
  // Unstages drafts, down to that length. Carried state must then be replayed from the logs.
  void take_back(int length);
  // For a sequence that will be thrown away: the pass reads and writes the caller's carried state.
  void begin_aside(std::span<const int32_t> tokens, const uint8_t* from, uint8_t* to);
  void copy_carried(std::span<uint8_t> first_bytes) const;
  void commit() noexcept;

  const std::shared_ptr<StatePools>& pools() const { return pools_; }
  int length() const { return length_; }
  int paged_length() const {
    return static_cast<int>(pages_.pages().size()) * kernels::kPageTokens;
  }
  moe_checkpoints checkpoints() const;
  // Staged tokens included.
  std::span<const int32_t> tokens() const { return tokens_; }
  // Window pages that were let go are null.
  std::span<uint8_t* const> pages(bool window) const {
    return (window ? window_pages_ : pages_).pages();
  }
  // Together they cover the staged positions.
  std::span<const Stretch> stretches() const { return stretches_; }
  // Whether the snapshot before the staged positions went down with a device.
  bool has_lost_start() const {
    return !stretches_.empty() && pools_->has_lost(stretches_[0].from);
  }
  // Null unless a replay may need this staged position.
  uint8_t* log(int position) const {
    const bool logged = position - length_ < drafts_ && pools_->layout.log_bytes() > 0;
    return logged ? logs_.pages()[position - length_] : nullptr;
  }

  // Set by a step while its pass is staged, so that no other step takes the sequence meanwhile.
  bool in_pass = false;

 private:
  friend class Image;

  struct Snapshot {
    int length;
    uint8_t* bytes;
  };

  bool is_checkpoint(int length) const;
  int last_checkpoint(int length) const;
  bool keeps(int length) const;
  void keep_as_spare(uint8_t* snapshot) noexcept;
  void drop_snapshots() noexcept;
  void drop_spares() noexcept;
  void drop_window_pages() noexcept;
  void stage(std::span<const int32_t> tokens, int drafts, int whole_length);
  void stage_snapshots();
  void stage_logs();
  void stage_pages(PageTable& table, size_t page_bytes, int whole_length);

  std::shared_ptr<StatePools> pools_;
  std::vector<int32_t> tokens_;
  PageTable pages_;
  PageTable window_pages_;
  std::vector<Snapshot> snapshots_;  // by rising length
  std::vector<Stretch> stretches_;
  // These two outlast a pass only while drafts keep coming, since fresh memory is slow to touch.
  std::vector<uint8_t*> spare_snapshots_;
  PageTable logs_;
  int passes_to_keep_them_ = 0;
  int length_ = 0;
  int drafts_ = 0;
  Landmarks landmarks_;
};

}  // namespace moe
