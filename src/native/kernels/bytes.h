// Products in int8. A block's sum is a whole number, so every instruction set gives the same bits.
//
// Rows and weights both pass through one orthogonal mix of each kSpread inputs before they are rounded. That leaves
// their product alone, and spreads a channel that is far larger than the rest. Each block has a scale of its own.
#pragma once

#include "tile.h"

namespace umbel {
namespace {

#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasByteProducts = true;
#else
constexpr bool kHasByteProducts = false;
#endif

// Weights are stored plus 128, as VNNI and AMX want one side unsigned. They start a sum at −128 × Σx to undo that.
#ifdef __AVX512VNNI__
constexpr bool kUnsignedWeights = true;
#else
constexpr bool kUnsignedWeights = false;
#endif

UMBEL_INLINE Vec flip_bytes(Vec x) { UMBEL_EACH(Floats(Words(x.part[i]) ^ 0x80808080u)); }
UMBEL_INLINE Vec to_floats(Vec x) { UMBEL_EACH(__builtin_convertvector(Integers(x.part[i]), Floats)); }

// In each lane, sum plus four products of bytes. Nothing saturates, because no byte is −128.
UMBEL_INLINE Floats add_byte_products(Floats x, Floats weights, Floats sum) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(x), "v"(weights));  // GCC surrounds the intrinsic with moves
  return sum;
#elif defined(__AVX512F__)
  const __m512i w = __m512i(weights), turned = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(__m512i(x)), __m512i{}, w);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(x)), turned);
  return Floats(Words(sum) + Words(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(x)), _mm256_sign_epi8(__m256i(weights), __m256i(x)));
  return Floats(Words(sum) + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Floats(vdotq_s32(int32x4_t(sum), int8x16_t(x), int8x16_t(weights)));
#else
  Words total = Words(sum);
  UMBEL_UNROLL for (int shift = 0; shift < 32; shift += 8)
    total += Words((Integers(Words(x) << shift) >> 24) * (Integers(Words(weights) << shift) >> 24));
  return Floats(total);
#endif
}
UMBEL_INLINE Vec add_byte_products(Vec x, Vec weights, Vec sum) {
  UMBEL_EACH(add_byte_products(x.part[i], weights.part[i], sum.part[i]));
}

// −1 in lane i if bit i is set, else 1.
template <unsigned kBits>
UMBEL_INLINE Vec signs() {
  static constexpr struct Table {
    float lanes[kLanes];
    constexpr Table() : lanes{} {
      for (int i = 0; i < kLanes; ++i) lanes[i] = kBits >> i & 1 ? -1 : 1;
    }
  } table;
  return load(table.lanes);
}

// A Hadamard transform of 64 inputs, after fixed signs that keep a constant row from ending up in one output.
UMBEL_INLINE void spread(const float* x, Index count, Vec* out) {
  auto mixed = [&](int at, Vec first_signs) __attribute__((always_inline)) {
    Vec v = load(x + at, count - at) * first_signs;
    v = fma(v, signs<0xaaaa>(), swap_lanes<1>(v));
    v = fma(v, signs<0xcccc>(), swap_lanes<2>(v));
    v = fma(v, signs<0xf0f0>(), swap_lanes<4>(v));
    return fma(v, signs<0xff00>(), swap_lanes<8>(v));
  };
  const Vec a = mixed(0, signs<0x7888>()), b = mixed(16, signs<0x7888>());
  const Vec c = mixed(32, signs<0x7888>()), d = mixed(48, signs<0x8777>());
  out[0] = (a + b) + (c + d);
  out[1] = (a - b) + (c - d);
  out[2] = (a + b) - (c + d);
  out[3] = (a - b) - (c - d);
}

// Each argument's lanes hold a number in their lowest byte.
UMBEL_INLINE Vec interleave_bytes(Vec a, Vec b, Vec c, Vec d) {
  UMBEL_EACH(Floats((Words(a.part[i]) & 0xffu) | (Words(b.part[i]) << 8 & 0xff00u) | (Words(c.part[i]) << 16 & 0xff0000u) |
                    Words(d.part[i]) << 24));
}

inline Index byte_steps(Index inputs) { return (inputs + kSpread - 1) / kSpread * kSpreadSteps; }

// Two passes over several blocks, so that the processor overlaps their long chains.
inline void round_bytes(const float* x, Index width, float* out) {
  constexpr Index kStretch = 8 * kBlock;
  constexpr float kMagic = 12582912.0f;  // adding it leaves a whole number in the low bits
  float* notes = out + byte_steps(width);
  for (Index count; (count = smaller(kStretch, width)) > 0; width -= count, x += count) {
    Vec mixed[kStretch / kLanes];
    float tops[kStretch / kBlock];
    for (Index block = 0; block < count; block += kBlock) {
      Vec top = splat(1e-30f);
      for (Index at = block; at < smaller(count, block + kBlock); at += kSpread) {
        Vec* const v = mixed + at / kLanes;
        count - at >= kSpread ? spread(x + at, kSpread, v) : spread(x + at, count - at, v);
        top = max(max(max(magnitude(v[0]), magnitude(v[1])), max(magnitude(v[2]), magnitude(v[3]))), top);
      }
      tops[block / kBlock] = max_of_lanes(top);
    }
    for (Index block = 0; block < count; block += kBlock, notes += 2) {
      const float top = tops[block / kBlock];
      const Vec factor = splat(127.0f / top), magic = splat(kMagic);
      Vec sums = splat(0.0f);
      for (Index at = block; at < smaller(count, block + kBlock); at += kSpread, out += kLanes) {
        Vec v[4];
        UMBEL_UNROLL for (int i = 0; i < 4; ++i) v[i] = fma(mixed[at / kLanes + i], factor, magic);
        store(out, interleave_bytes(v[0], v[1], v[2], v[3]));
        sums = sums + (((v[0] - magic) + (v[1] - magic)) + ((v[2] - magic) + (v[3] - magic)));
      }
      const float sum = sum_of_lanes(sums);
      notes[0] = top * (1.0f / (127 * 8)) + sum * 0.0f;  // the mix made rows 8 times longer; damage stays NaN
      const int32_t offset = sum >= -1e6f && sum <= 1e6f ? int32_t(sum) * -128 : 0;
      __builtin_memcpy(notes + 1, &offset, 4);
    }
  }
}

// Adds a block's whole-number sums to a row's total.
UMBEL_INLINE void add_scaled(Vec sums, Vec weight_scales, Vec row_scale, float* total) {
  store(total, fma(to_floats(sums), weight_scales * row_scale, load(total)));
}

// The sets without an instruction need registers for the steps in between.
constexpr int kByteRows = kRegisters == 2 ? 4 : kHasByteProducts ? kTileRows : 5;

// One tile of rows against a whole panel, which comes from the L2 cache. The tile's inputs and totals stay in L1.
template <int R>
__attribute__((noinline)) void tile_of_bytes(const Product& job, const Packed& weight, Index row, Index panel,
                                             Prefetcher& prefetcher, float* total) {
  constexpr int C = strips_for(R);
  const Index x_stride = job.x.stride, all_steps = byte_steps(weight.inputs);
  const float *first_x = job.x.data + row * x_stride, *notes = first_x + all_steps, *block = panel_of(weight, panel);
  const Destination destination{job, row, panel * kPanel};
  Prefetcher ahead = prefetcher;
  for (Index start = 0; start < all_steps; start += kBlock / 4, notes += 2) {
    const Index steps = smaller<Index>(kBlock / 4, all_steps - start);
    if (&weight == job.weight) destination.fetch(0, R, start / (kBlock / 4));
    for (int strip = 0; strip < kPanelStrips; strip += C) {
      Tile<R, C> tile;
      if (kUnsignedWeights) UMBEL_ROWS UMBEL_STRIPS tile.sums[r][c] = splat_word(notes + r * x_stride + 1);
      const float* words = block + kPanel + strip * kSpreadSteps * kLanes;
      const float* x[R];
      UMBEL_ROWS x[r] = first_x + start + r * x_stride;
      auto step = [&](int k, auto a, auto& b) __attribute__((always_inline)) {
        if (!kUnsignedWeights) UMBEL_STRIPS b[c] = flip_bytes(b[c]);
        UMBEL_UNROLL for (int i = 0; i < (R < kByteRows ? C : k % 2); ++i) ahead.step();
        UMBEL_ROWS {
          const Vec word = splat_word(a(r));
          UMBEL_STRIPS tile.sums[r][c] = add_byte_products(word, b[c], tile.sums[r][c]);
        }
      };
      constexpr int kUnrolled = R == kByteRows && kHasByteProducts ? kSpreadSteps : 2;
      for (Index done = 0; done < steps; done += kSpreadSteps, words += (kPanelStrips - 1) * kSpreadSteps * kLanes)
        _Pragma("GCC unroll 1") for (int k = 0; k < kSpreadSteps; k += kUnrolled)
          tile.template stretch<kUnrolled, kSpreadSteps * kLanes>(x, words, step);
      UMBEL_ROWS {
        const Vec row_scale = splat(notes[r * x_stride]);
        UMBEL_STRIPS {
          const Index column = (strip + c) * kLanes;
          add_scaled(tile.sums[r][c], load(block + column), row_scale, total + r * kPanel + column);
        }
      }
    }
    block += (steps + 1) * kPanel;
  }
  prefetcher = ahead;
}

// Walks over the next panel while `rows` pass over this one.
inline Prefetcher byte_prefetcher(const Packed& weight, Index rows, Index next_panel) {
  const Index in_two_steps = rows / kByteRows * kPanelStrips / strips_for(kByteRows) + (rows % kByteRows ? 2 * kPanelStrips : 0);
  const Index prefetches = in_two_steps * byte_steps(weight.inputs) / 2;
  return {uintptr_t(panel_of(weight, next_panel)), smaller<Index>(64, (4 * weight.steps * kPanel + prefetches - 1) / prefetches)};
}

}  // namespace
}  // namespace umbel
