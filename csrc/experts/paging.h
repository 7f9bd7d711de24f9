// How Experts of mixed sizes lie in pages of one size.
//
// Kernels take one row group at a time, so only a group has to be contiguous. Any free pages can
// therefore hold any Expert, and a cache of them never fragments. The page size is the one that
// wastes least on this model's shapes.
#pragma once

#include "experts/catalog.h"

namespace moe {

// The header at the start of an Expert's first page. The tables of its row groups follow it.
struct PagedExpert {
  FeedForward weights;
  std::array<uint8_t**, ExpertCatalog::kMostParts> groups;
  std::array<Matrix, 3> matrices;
  std::array<Vector, 3> biases;
};

class Paging {
 public:
  explicit Paging(const ExpertCatalog& catalog);

  size_t page_bytes() const { return page_bytes_; }
  int pages_of(int key) const;
  int largest_expert_pages() const { return largest_expert_pages_; }
  int64_t total_pages() const { return total_pages_; }

  // Lays an empty Expert out in the pages that `take_page` gives.
  PagedExpert* lay_out(int key, FunctionRef<uint8_t*()> take_page) const;

 private:
  const ExpertCatalog& catalog_;
  size_t page_bytes_ = 0;
  int largest_expert_pages_ = 0;
  int64_t total_pages_ = 0;
};

}  // namespace moe
