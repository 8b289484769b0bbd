// Keys and values in bf16, and the arithmetic on them that rounded_attention.h leaves open.
#pragma once

#include "bf16.h"
#include "rounded_pages.h"
#include "tile.h"

namespace umbel {
namespace {

// Moves the bf16 number of each lane from its high half to its low one.
UMBEL_INLINE Vec to_low_half(Vec x) { UMBEL_RETURN_PER_REGISTER(Floats(Words(x.part[i]) >> 16)); }

// Rounds two vectors of finite numbers to bf16, half away from zero, and pairs them in words.
UMBEL_INLINE Vec pair_as_bf16(Vec low, Vec high) {
  UMBEL_RETURN_PER_REGISTER(
      Floats((Words(low.part[i]) + 0x8000u) >> 16 | ((Words(high.part[i]) + 0x8000u) & 0xffff0000u)));
}

// Pages in bf16. Queries, keys, weights and values are each rounded, and all sums are in fp32.
// A token that is not finite has a key of NaN.
struct Bf16Pages : PageLayout<2> {
  static constexpr int kQueryNotes = 0;  // the floats that follow a query's words
  static constexpr float kTopWeight = 1;

  static void write_tokens(Rows keys, Rows values, Index first_slot, float* head) {
    for (Index i = 0; i < keys.count; ++i)
      write_token(keys.data + i * keys.stride, values.data + i * values.stride, keys.width, first_slot + i, head);
  }

  static UMBEL_INLINE void write_token(const float* key, const float* value, Index dim, Index slot, float* head) {
    const Index padded = in_whole_strips(dim);
    alignas(64) float words[kMaxRoundedHead / 2];
    Vec damage = splat(0.0f);  // NaN in a lane that met a number that is not finite
    for (Index d = 0; d < dim; d += kLanes) {
      const Vec numbers = nearest_bf16(load(value + d, dim - d));
      const Vec finite = if_less(magnitude(numbers), splat(kInfinity), numbers, splat(0.0f));
      float* const at = head + value_at(padded, slot) + d * kValueSteps;
      store(at, insert(load(at), to_low_half(finite), slot));
      const Vec key_numbers = load(key + d, dim - d);
      store_as_bf16(words + d / 2, key_numbers);
      damage = fma(numbers, splat(0.0f), fma(key_numbers, splat(0.0f), damage));
    }
    if (sum_of_lanes(damage) != 0) __builtin_memset(words, 0xff, 4);
    write_key(words, padded, slot, head);
  }

  static void read_token(const float* head, Index dim, Index slot, float* key, float* value) {
    const Index padded = in_whole_strips(dim);
    uint16_t halves[kMaxRoundedHead];
    read_key(head, padded, slot, halves);
    for (Index d = 0; d < dim; ++d) key[d] = __builtin_bit_cast(float, uint32_t(halves[d]) << 16);
    for (Index d = 0; d < dim; d += kLanes)
      store(value + d, extract(load(head + value_at(padded, slot) + d * kValueSteps), slot), dim - d);
  }

  static void round_queries(const Heads& queries, float scale, float* words, Index stride) {
    for (Index i = 0; i < queries.count; ++i, words += stride)
      for (Index d = 0; d < queries.dim; d += kLanes)
        store_as_bf16(words + d / 2, load(queries.at[i] + d, queries.dim - d) * splat(scale));
  }

  // A score is first_sum(), then add_key() for each step, then score(). One of NaN becomes +∞, which no maximum drops.
  static UMBEL_INLINE Vec first_sum(const float*) { return splat(0.0f); }
  static UMBEL_INLINE Vec loaded_key(Vec words) { return words; }
  static UMBEL_INLINE Vec add_key(Vec query, Vec key, Vec sum) { return add_bf16_products(query, key, sum); }
  static UMBEL_INLINE Vec score(Vec sum, const float*, const float*) { return min(sum, splat(kInfinity)); }

  // Sums one query's weights for a page, lane by lane.
  static UMBEL_INLINE Vec total_weight(const Vec (&weights)[kPageStrips], const float*) {
    return (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  static UMBEL_INLINE void round_weights(const Vec (&weights)[kPageStrips], float* words) {
    store(words, pair_as_bf16(weights[0], weights[1]));
    store(words + kLanes, pair_as_bf16(weights[2], weights[3]));
  }

  static UMBEL_INLINE Vec add_value(Vec weight, Vec value, Vec sum) { return add_bf16_products(weight, value, sum); }
  static UMBEL_INLINE Vec as_floats(Vec sum) { return sum; }

  // Writes a query's output, times `share`. Adding 0 hides the sign of a zero, which a hidden value may have decided.
  static UMBEL_INLINE void write_output(float* total, Index dim, float share, float* to) {
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load(total + d) * splat(share) + splat(0.0f), dim - d);
  }
};

// The same pages and the same bits, for sets without an instruction for bf16. Widening competes with multiply-adds for
// ports, so queries and weights are rounded but stay in fp32.
struct WideBf16Pages : Bf16Pages {
  static constexpr int kFloatsPerStep = 2;

  // The numbers that multiply the two halves of a page's words.
  struct Pair {
    Vec low, high;
  };

  static void round_queries(const Heads& queries, float scale, float* floats, Index stride) {
    for (Index i = 0; i < queries.count; ++i, floats += stride)
      for (Index d = 0; d < queries.dim; d += kLanes)
        store(floats + d, nearest_bf16(load(queries.at[i] + d, queries.dim - d) * splat(scale)));
  }
  static UMBEL_INLINE Pair loaded_query(const float* at) { return {splat_word(at), splat_word(at + 1)}; }
  static UMBEL_INLINE Vec add_key(Pair query, Vec key, Vec sum) { return add_products(query, key, sum); }

  // Writes the low half of each step, and then the high ones.
  static UMBEL_INLINE void round_weights(const Vec (&weights)[kPageStrips], float* floats) {
    UMBEL_FOR(c, kPageStrips / 2) {
      const Vec pairs = pair_as_bf16(weights[2 * c], weights[2 * c + 1]);
      store(floats + c * kLanes, low_half(pairs));
      store(floats + c * kLanes + kValueSteps, high_half(pairs));
    }
  }
  static UMBEL_INLINE Pair loaded_weight(const float* at) { return {splat_word(at), splat_word(at + kValueSteps)}; }
  static UMBEL_INLINE Vec add_value(Pair weight, Vec value, Vec sum) { return add_products(weight, value, sum); }

 private:
  static UMBEL_INLINE Vec add_products(Pair a, Vec words, Vec sum) {
    return accumulate(a.low, low_half(words), accumulate(a.high, high_half(words), sum));
  }
};

}  // namespace
}  // namespace umbel
