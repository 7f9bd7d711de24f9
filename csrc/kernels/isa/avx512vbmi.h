// AVX-512 with VBMI as well, whose byte permutes read a codebook without a gather: one of them
// looks 64 indices up among 128 bytes.
#pragma once

#include "kernels/isa/x86_512.h"

namespace moe::kernels::MOE_ISA {

inline constexpr int kPermuteBytes = 128;

// The bits of `first` under the mask, and the other bits of `second`.
template <class Bits>
constexpr Bits merged(uint32_t mask, Bits first, Bits second) {
  return ((first ^ second) & mask) ^ second;
}

// Exchanges the high nibbles of `first` with the low nibbles of `second`.
template <class Bits>
constexpr void cross_nibbles(Bits& first, Bits& second) {
  const Bits high = merged(0x0F0F0F0F, first >> 4, second);
  first = merged(0x0F0F0F0F, first, second << 4);
  second = high;
}

// An entry has eight ranks of two bits or four of three, so two planes of bytes hold a codebook.
// The first has the ranks of an entry's bytes 0 and 1, and the second those of bytes 2 and 3.
//
// The largest codebook would take 16 permutes for each. But it is sorted by its last four weights,
// which change once at most in each of 128 runs. So its planes are the first four weights and the
// last four, and three permutes give the second: `before` a run's `change`, and `after` it.
template <int Size>
struct Planes {
  static constexpr int kRunEntries = Size / kPermuteBytes;
  static constexpr bool kHasRuns = kRunEntries == 16;

  alignas(64) uint8_t bytes[2][Size] = {};
  alignas(64) uint8_t before[kPermuteBytes] = {};
  alignas(64) uint8_t after[kPermuteBytes] = {};
  alignas(64) uint8_t change[kPermuteBytes] = {};  // the low byte of an index
  bool changes_once_a_run = true;
  bool has_octets = false;

  constexpr explicit Planes(const uint32_t (&codebook)[Size]) {
    for (const uint32_t entry : codebook) has_octets = has_octets || (entry & 0xF0F0F0F0) != 0;
    for (int index = 0; index < Size; ++index) {
      uint32_t first = codebook[index] | codebook[index] >> (has_octets ? 6 : 4);
      uint32_t second = first >> 16;
      if (kHasRuns) cross_nibbles(first, second);
      bytes[0][index] = static_cast<uint8_t>(first);
      bytes[1][index] = static_cast<uint8_t>(second);
    }
    for (int run = 0; kHasRuns && run < kPermuteBytes; ++run) find_change(run);
  }

  constexpr void find_change(int run) {
    const int end = (run + 1) * kRunEntries;
    int index = run * kRunEntries;
    before[run] = bytes[1][index];
    after[run] = bytes[1][end - 1];
    while (bytes[1][index] == before[run] && before[run] != after[run]) ++index;
    change[run] = static_cast<uint8_t>(index);
    for (; index < end; ++index) changes_once_a_run &= bytes[1][index] == after[run];
  }
};

inline U32 blend(__mmask64 mask, U32 if_clear, U32 if_set) {
  return as<U32>(_mm512_mask_blend_epi8(mask, as<__m512i>(if_clear), as<__m512i>(if_set)));
}

// Replaces each byte under the mask with the table's entry for its low seven bits.
inline U32 permute(const uint8_t* table, U32 indices, __mmask64 mask = UINT64_MAX) {
  return as<U32>(_mm512_mask2_permutex2var_epi8(load<__m512i>(table), as<__m512i>(indices), mask,
                                                load<__m512i>(table + 64)));
}

// gathered_codebooks.h says what this does. Here `set` does the permutes, which keeps them out of
// the long chain that ends in a product.
template <const auto& Codebook>
class Indices {
 public:
  void set(const uint8_t* low_bytes, U32 high = U32{}) {
    const auto low = load<U32>(low_bytes);
    U32 first = among<kSize>(kPlanes.bytes[0], low, high);
    U32 second;
    if constexpr (kPlanes.kHasRuns) {
      static_assert(kPlanes.changes_once_a_run);
      const U32 runs = merged(0x0F0F0F0F, low >> 4, high << 4);
      const auto change = as<__m512i>(permute(kPlanes.change, runs));
      second = blend(_mm512_cmpge_epu8_mask(as<__m512i>(low), change),
                     permute(kPlanes.before, runs), permute(kPlanes.after, runs));
      cross_nibbles(first, second);
    } else {
      second = among<kSize>(kPlanes.bytes[1], low, high);
    }
    even_ = merged(0x00FF00FF, first, second << 8);
    odd_ = merged(0x00FF00FF, first >> 8, second);
  }

  Entries look_up() const {
    return {{widened(even_, 0), widened(odd_, 0), widened(even_, 1), widened(odd_, 1)}};
  }

 private:
  static constexpr int kSize = sizeof Codebook / sizeof(uint32_t);
  static constexpr Planes<kSize> kPlanes{Codebook};

  // The byte of each index among `Count` of a plane's.
  template <int Count>
  static U32 among(const uint8_t* bytes, U32 low, U32 high) {
    if constexpr (Count > 256) {
      const __mmask64 upper =
          _mm512_test_epi8_mask(as<__m512i>(high), _mm512_set1_epi8(Count >> 9));
      return blend(upper, among<Count / 2>(bytes, low, high),
                   among<Count / 2>(bytes + Count / 2, low, high));
    } else {
      const __mmask64 upper = _mm512_movepi8_mask(as<__m512i>(low));
      return permute(bytes + kPermuteBytes, permute(bytes, low, _knot_mask64(upper)), upper);
    }
  }

  // The entry that is packed in the low or the high half of each lane. Each of its bytes is eight
  // bits from the start that is given for it.
  static U32 widened(U32 pairs, int half) {
    constexpr uint64_t kStarts = kPlanes.has_octets ? 0x0A080200 : 0x0C080400;
    const uint64_t starts = (kStarts | (kStarts + 0x20202020) << 32) + half * 0x1010101010101010;
    const U32 entries = as<U32>(_mm512_multishift_epi64_epi8(
        _mm512_set1_epi64(static_cast<int64_t>(starts)), as<__m512i>(pairs)));
    return kPlanes.has_octets ? entries & 0x33333333 : entries;
  }

  U32 even_;
  U32 odd_;
};

}  // namespace moe::kernels::MOE_ISA
