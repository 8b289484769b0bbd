// Rounding to bf16, and products of bf16 pairs for sets that have an instruction for them.
#pragma once

#include "simd.h"

namespace umbel {
namespace {

// UMBEL_EMULATE spells instructions out, so that any machine can test the code around them.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) || defined(UMBEL_EMULATE)
constexpr bool kHasPairProducts = true;
#else
constexpr bool kHasPairProducts = false;
#endif

// sum + a.high · b.high + a.low · b.low. Each instruction set rounds it in its own way.
UMBEL_INLINE Vec add_pair_products(Vec a, Vec b, Vec sum) {
#if defined(__AVX512BF16__)
  UMBEL_EACH(_mm512_dpbf16_ps(sum.part[i], (__m512bh)a.part[i], (__m512bh)b.part[i]));
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  UMBEL_EACH(vbfdotq_f32(sum.part[i], vreinterpretq_bf16_f32(a.part[i]), vreinterpretq_bf16_f32(b.part[i])));
#else
  return fma(low_half(a), low_half(b), fma(high_half(a), high_half(b), sum));
#endif
}

inline void round_floats(const float* x, Index width, float* out) {
  for (Index i = 0; i < width; i += kLanes) store(out + i, nearest_bf16(load(x + i, width - i)), width - i);
}

inline void round_pairs(const float* x, Index width, float* out) {
  typedef uint32_t Wide __attribute__((vector_size(4 * kLanes)));
  typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
  for (Index i = 0; i < width; i += kLanes) {
    Wide wide;
    store(&wide, nearest_bf16(load(x + i, width - i)));
    const Narrow narrow = __builtin_convertvector(wide >> 16, Narrow);
    if (width - i >= kLanes) __builtin_memcpy(out + i / 2, &narrow, sizeof narrow);
    else __builtin_memcpy(out + i / 2, &narrow, (width - i + 1) / 2 * 4);
  }
}

}  // namespace
}  // namespace umbel
