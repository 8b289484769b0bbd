// The layout of pages of keys and values in bf16 and in int8.
//
// One head of a page holds the keys as [step][token], where a word has consecutive channels, and then the values as
// [strip of channels][step][lane = channel], where a word has tokens that lie kLanes apart.
//
// Tokens share words, so a hidden value cannot be skipped. It is multiplied by zero instead, which changes no bit,
// because a page starts as zeros and its values are always finite. A token that is not finite is marked in its key.
#pragma once

#include "functions.h"

namespace umbel {
namespace {

constexpr int kPageStrips = kPage / kLanes;

inline Index in_whole_strips(Index channels) { return (channels + kLanes - 1) / kLanes * kLanes; }

// Up to kLanes heads that are rounded together.
struct Heads {
  Index dim, count = 0;
  const float* at[kLanes] = {};
};

// Finds the parts of one head of a page, whose words each hold kPerWord numbers.
template <int kPerWord>
struct PageLayout {
  static constexpr int kBits = 32 / kPerWord;
  static constexpr int kValueSteps = kPage / kPerWord;

  // A query, or its weights, has one word for each step, which goes into every lane.
  static constexpr int kFloatsPerStep = 1;
  static UMBEL_INLINE Vec loaded_query(const float* word) { return splat_word(word); }
  static UMBEL_INLINE Vec loaded_weight(const float* word) { return splat_word(word); }

  static Index key_steps(Index padded_dim) { return padded_dim / kPerWord; }
  static Index values_at(Index padded_dim) { return key_steps(padded_dim) * kPage; }

  // Finds the first word of a slot's value, and the bit at which its numbers start in each word.
  static Index value_at(Index padded_dim, Index slot) {
    return values_at(padded_dim) + (slot / (kPerWord * kLanes) * kLanes + slot % kLanes) * kLanes;
  }
  static int value_shift(Index slot) { return slot / kLanes % kPerWord * kBits; }

  // Puts the lowest kBits of each lane into its slot's place in a word.
  static UMBEL_INLINE Vec insert(Vec words, Vec numbers, Index slot) {
    const int shift = value_shift(slot);
    const uint32_t place = ((1u << kBits) - 1) << shift;
    UMBEL_RETURN_PER_REGISTER(Floats((Words(words.part[i]) & ~place) | (Words(numbers.part[i]) << shift & place)));
  }

  // Moves a slot's numbers to the highest kBits of their words, and clears the rest.
  static UMBEL_INLINE Vec extract(Vec words, Index slot) {
    UMBEL_RETURN_PER_REGISTER(Floats(Words(words.part[i]) >> value_shift(slot) << (32 - kBits)));
  }

  // Each copies a slot's key between the page and consecutive words.
  static UMBEL_INLINE void write_key(const float* words, Index padded_dim, Index slot, float* head) {
    for (Index step = 0; step < key_steps(padded_dim); ++step)
      __builtin_memcpy(head + step * kPage + slot, words + step, 4);
  }
  static void read_key(const float* head, Index padded_dim, Index slot, void* words) {
    for (Index step = 0; step < key_steps(padded_dim); ++step)
      __builtin_memcpy(static_cast<char*>(words) + 4 * step, head + step * kPage + slot, 4);
  }
};

}  // namespace
}  // namespace umbel
