// Ordered lists of small integers, each of which is in one list at most. Nothing allocates after
// construction, and everything takes constant time.
#pragma once

#include <cstddef>
#include <vector>

namespace moe {

class IndexLists {
 public:
  static constexpr int kNone = -1;
  static constexpr size_t kBytesPerItem = 3 * sizeof(int);

  // Each list is a ring through a node of its own, which follows the items' nodes.
  IndexLists(int items, int lists) : items_(items), nodes_(items + lists) {
    for (int head = items; head < items + lists; ++head) nodes_[head] = {head, head, kNone};
  }

  int list_of(int item) const { return nodes_[item].list; }
  int front(int list) const { return after(items_ + list); }
  int after(int item) const { return nodes_[item].next < items_ ? nodes_[item].next : kNone; }

  // Takes the item out of its list first.
  void push_back(int list, int item) {
    remove(item);
    const int head = items_ + list;
    const int last = nodes_[head].previous;
    nodes_[item] = {last, head, list};
    nodes_[last].next = nodes_[head].previous = item;
  }

  void remove(int item) {
    Node& node = nodes_[item];
    if (node.list == kNone) return;
    nodes_[node.previous].next = node.next;
    nodes_[node.next].previous = node.previous;
    node.list = kNone;
  }

 private:
  struct Node {
    int previous = kNone;
    int next = kNone;
    int list = kNone;
  };

  int items_;
  std::vector<Node> nodes_;
};

}  // namespace moe
