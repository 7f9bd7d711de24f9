// The mixing of attention: norms, rope, the cache and the softmax, at any depth.
//
// The pages that a batch reads are cut into pieces, whose partial results add up. Most steps are
// one piece. More are needed where a driver would take one for a hang, or where pages have to be
// streamed because the mirror has no room for them.
#pragma once

#include "vulkan/feed.h"
#include "vulkan/kv_mirror.h"
#include "vulkan/mixer_program.h"

namespace moe::vulkan {

class AttentionProgram final : public BlockProgram {
 public:
  static bool can_run(const AttentionSpec& spec) {
    return spec.key_size <= static_cast<int>(kLargestHead);
  }

  AttentionProgram(MixerAreas& areas, AttentionSpec spec, KvMirror& mirror,
                   double piece_operations);

  void record(const Run& run) override;
  void decline(const Batch& batch) override { mirror_.forget_written_pages(batch); }

 private:
  // The next page that a piece is to take.
  struct Cursor {
    size_t segment = 0;
    int page = 0;
  };
  struct Streamed {
    size_t entry;
    const uint8_t* bytes;
  };

  Word group_size() const { return spec_.heads / spec_.kv_heads; }
  Word head_bytes() const { return spec_.page_bytes / spec_.kv_heads; }
  void send_positions(const Run& run) const;
  void rotate(const Run& run) const;
  void store_on_host(const Run& run) const;
  // Fills the tasks, the table and the streamed pages. Returns whether more pieces follow.
  bool cut_piece(const Batch& batch, Word splits, Cursor& cursor);
  void attend(const Run& run, Word splits, DevicePointer piece) const;
  void attend_in_pieces(const Run& run, Word splits, Cursor cursor, bool has_more);
  void merge(const Run& run, Word splits) const;

  AttentionSpec spec_;
  KvMirror& mirror_;
  int layer_;  // in the mirror
  double piece_operations_;
  Kernel rotate_, attend_;
  DeviceNorm query_norm_, key_norm_;
  const Blob* sinks_;

  Moves moves_;
  Area queries_, keys_, values_;
  Values mixed_;
  Area angles_, cells_, partials_;
  // A piece is its tasks, its table and its streamed pages.
  Area pieces_;
  size_t table_offset_;
  size_t pages_offset_;

  std::vector<Task> tasks_;
  std::vector<Address> table_;
  std::vector<Streamed> streamed_;
};

}  // namespace moe::vulkan
