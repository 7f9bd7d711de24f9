// The source of every number in a generated test.
//
// From a seed alone, all choices are sound. An edit replaces one of them with anything at all, and
// what is derived from it follows suit, so that the fault gets past the first comparison of shapes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <span>

namespace moe::tests {

enum Topic : uint8_t { kSettings, kTensors, kCalls, kTopics };

// Any eight bytes are an edit.
struct Edit {
  uint8_t topic;
  uint8_t index;  // of the choice within its topic
  uint8_t field;  // of a tensor
  uint8_t manner;
  int32_t value;

  template <class Integer>
  Integer changed(Integer usual) const {
    constexpr int64_t kAwkward[] = {0,       -1,        1,         2,         31,       33,
                                    1024,    1025,      1 << 14,   1 << 16,   1 << 21,  1 << 24,
                                    1 << 30, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
    const auto bits = static_cast<uint32_t>(value);
    if (manner % 4 == 0) return static_cast<Integer>(kAwkward[bits % std::size(kAwkward)]);
    if (manner % 4 == 1) return static_cast<Integer>(static_cast<uint64_t>(usual) + bits % 9 - 4);
    return static_cast<Integer>(manner % 4 == 2 ? value & 127 : value);
  }

  float real() const {
    using Limits = std::numeric_limits<float>;
    constexpr float kAwkward[] = {
        Limits::quiet_NaN(), Limits::infinity(),  -Limits::infinity(), 0, -1,
        Limits::max(),       Limits::denorm_min()};
    if (manner % 4 == 3) return std::bit_cast<float>(value);
    return kAwkward[static_cast<uint32_t>(value) % std::size(kAwkward)];
  }
};

class Choices {
 public:
  Choices(uint32_t seed, Topic topic, std::span<const Edit> edits = {})
      : state_(uint64_t{seed} * kTopics + topic), topic_(topic), edits_(edits) {}

  // SplitMix64, which unlike the standard's distributions is the same in every library.
  uint32_t random() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    return static_cast<uint32_t>((bits ^ bits >> 27) * 0x94D049BB133111EB >> 32);
  }

  // The edit of the next choice, or null.
  const Edit* next() {
    const uint8_t index = count_++;
    const auto found = std::find_if(edits_.begin(), edits_.end(), [&](const Edit& edit) {
      return edit.topic % kTopics == topic_ && edit.index == index;
    });
    return found == edits_.end() ? nullptr : &*found;
  }

  // These three stay in their ranges.
  int kind(uint32_t usual, int kinds) {
    const Edit* edit = next();
    return static_cast<int>((edit != nullptr ? static_cast<uint32_t>(edit->value) : usual) % kinds);
  }
  int below(int end) { return kind(random(), end); }
  bool flag() { return below(2) == 1; }

  template <class Integer>
  Integer number(Integer usual) {
    const Edit* edit = next();
    return edit != nullptr ? edit->changed(usual) : usual;
  }
  int one_of(std::initializer_list<int> usual) {
    return number(usual.begin()[random() % usual.size()]);
  }
  // The length of a list that will really be that long, unless it is negative.
  int count(int usual, int most = 1030) { return std::min(number(usual), most); }

  float real(float usual) {
    const Edit* edit = next();
    return edit != nullptr ? edit->real() : usual;
  }

  // Edited, it fills the field and has no terminator.
  template <size_t Size>
  void word(char (&field)[Size], std::initializer_list<const char*> usual) {
    set_text(field, usual.begin()[below(static_cast<int>(usual.size()))]);
    if (next() != nullptr) std::fill_n(field, Size, 'x');
  }

  template <size_t Size>
  static void set_text(char (&field)[Size], const char* text) {
    for (char& letter : field) letter = *text != 0 ? *text++ : '\0';
  }

 private:
  uint64_t state_;
  Topic topic_;
  std::span<const Edit> edits_;
  uint8_t count_ = 0;
};

// Arithmetic on sizes that may have been edited. It wraps.
inline int times(int first, int second) { return static_cast<int>(int64_t{first} * second); }
inline int plus(int first, int second) { return static_cast<int>(int64_t{first} + second); }

}  // namespace moe::tests
