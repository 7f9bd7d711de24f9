#include "experts/paging.h"

#include <algorithm>
#include <new>

namespace moe {
namespace {

using Shape = ExpertCatalog::Shape;

// Smaller pages would save little, and break up the runs that the CPU prefetches.
constexpr size_t kMostPagesPerExpert = 32;

size_t header_bytes(const Shape& shape) {
  size_t bytes = sizeof(PagedExpert);
  for (const auto& [groups, group_bytes] : shape) bytes += groups * sizeof(uint8_t*);
  return Arena::rounded(bytes);
}

int count_pages(const Shape& shape, size_t page_bytes) {
  size_t pages = 1;
  size_t used = header_bytes(shape);
  for (const auto& [groups, group_bytes] : shape) {
    if (groups == 0) break;
    const size_t bytes = Arena::rounded(group_bytes);
    const size_t here = std::min<size_t>(groups, (page_bytes - used) / bytes);
    used += here * bytes;
    if (const size_t left = groups - here; left > 0) {
      const size_t per_page = page_bytes / bytes;
      pages += (left - 1) / per_page + 1;
      used = ((left - 1) % per_page + 1) * bytes;
    }
  }
  return static_cast<int>(pages);
}

}  // namespace

Paging::Paging(const ExpertCatalog& catalog) : catalog_(catalog) {
  size_t smallest = 0;
  size_t largest = 0;
  for (const auto& [shape, count] : catalog.shapes()) {
    size_t bytes = header_bytes(shape);
    smallest = std::max(smallest, bytes);
    for (const auto& [groups, group_bytes] : shape) {
      smallest = std::max(smallest, Arena::rounded(group_bytes));
      bytes += groups * Arena::rounded(group_bytes);
    }
    largest = std::max(largest, bytes);
  }
  smallest = std::max(smallest, largest / kMostPagesPerExpert);

  for (size_t bytes = largest; bytes >= smallest && bytes > 0;
       bytes -= Arena::rounded(bytes / 256)) {
    int64_t total = 0;
    int most = 0;
    for (const auto& [shape, count] : catalog.shapes()) {
      const int pages = count_pages(shape, bytes);
      total += int64_t{pages} * count;
      most = std::max(most, pages);
    }
    if (page_bytes_ == 0 || total * bytes < total_pages_ * page_bytes_) {
      page_bytes_ = bytes;
      total_pages_ = total;
      largest_expert_pages_ = most;
    }
  }
}

int Paging::pages_of(int key) const { return count_pages(catalog_.shape_of(key), page_bytes_); }

PagedExpert* Paging::lay_out(int key, FunctionRef<uint8_t*()> take_page) const {
  uint8_t* page = take_page();
  size_t used = header_bytes(catalog_.shape_of(key));
  auto* expert = new (page) PagedExpert{};
  auto** table = reinterpret_cast<uint8_t**>(expert + 1);
  auto part_table = expert->groups.begin();
  Matrix* matrix = expert->matrices.data();
  Vector* bias = expert->biases.data();

  for (const ExpertPart& part : catalog_.parts(key)) {
    const size_t bytes = Arena::rounded(part.source.group_bytes());
    for (int group = 0; group < part.source.groups(); ++group, used += bytes) {
      if (used + bytes > page_bytes_) {
        page = take_page();
        used = 0;
      }
      table[group] = page + used;
    }
    Linear& linear = expert->weights.*part.linear;
    if (part.source.is_vector()) {
      bias->values = reinterpret_cast<const float*>(table[0]);
      linear.bias = bias++;
    } else {
      *matrix = part.source.shape();
      matrix->scattered = table;
      linear.weight = matrix++;
    }
    *part_table++ = table;
    table += part.source.groups();
  }
  return expert;
}

}  // namespace moe
