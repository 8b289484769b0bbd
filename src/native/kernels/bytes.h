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

template <int kSpreads>
UMBEL_INLINE void round_block(const float* x, Index count, float* words, float* notes) {
  constexpr int C = 4 * kSpreads;
  constexpr float kMagic = 12582912.0f;  // adding it leaves a whole number in the low bits
  Vec v[C], tops = splat(1e-30f), sums = splat(0.0f);
  UMBEL_UNROLL for (int i = 0; i < kSpreads; ++i) spread(x + i * kSpread, count - i * kSpread, v + 4 * i);
  UMBEL_STRIPS tops = max(magnitude(v[c]), tops);
  const float top = max_of_lanes(tops);
  const Vec factor = splat(127.0f / top);
  UMBEL_STRIPS {
    v[c] = fma(v[c], factor, splat(kMagic));
    sums = sums + (v[c] - splat(kMagic));
  }
  UMBEL_UNROLL for (int c = 0; c < C; c += 4) store(words + c * 4, interleave_bytes(v[c], v[c + 1], v[c + 2], v[c + 3]));
  const float sum = sum_of_lanes(sums);
  notes[0] = top * (1.0f / (127 * 8)) + sum * 0.0f;  // the mix made rows 8 times longer; damage stays NaN
  const int32_t offset = sum == sum ? int32_t(sum) * -128 : 0;
  __builtin_memcpy(notes + 1, &offset, 4);
}

inline Index byte_steps(Index inputs) { return (inputs + kSpread - 1) / kSpread * (kSpread / 4); }

inline void round_bytes(const float* x, Index width, float* out) {
  float* notes = out + byte_steps(width);
  for (Index at = 0; at < width; at += kBlock, notes += 2) {
    if (width - at >= kBlock) round_block<2>(x + at, kBlock, out + at / 4, notes);
    else if (width - at > kSpread) round_block<2>(x + at, width - at, out + at / 4, notes);
    else round_block<1>(x + at, width - at, out + at / 4, notes);
  }
}

// Adds a block's whole-number sums to a row's total.
UMBEL_INLINE void add_scaled(Vec sums, Vec weight_scales, Vec row_scale, bool first, float* total) {
  store(total, fma(to_floats(sums), weight_scales * row_scale, first ? splat(0.0f) : load(total)));
}

struct ByteTask {
  const float *x, *notes;
  Index x_stride;
  const float* block;
  Index steps;
  float* total;
  Prefetcher ahead;
};

// The sets without an instruction need registers for the steps in between.
constexpr int kByteRows = kRegisters == 2 ? 4 : kHasByteProducts ? kTileRows : 5;

template <int R, bool kFirst>
__attribute__((noinline)) void block_of_bytes(ByteTask& task, Index tiles) {
  constexpr int C = strips_for(R);
  const Index x_stride = task.x_stride, steps = task.steps;
  Prefetcher ahead = task.ahead;
  for (; tiles > 0; --tiles, task.x += R * x_stride, task.notes += R * x_stride, task.total += R * kPanel) {
    for (int strip = 0; strip < kPanelStrips; strip += C) {
      Tile<R, C> tile;
      if (kUnsignedWeights) UMBEL_ROWS UMBEL_STRIPS tile.sums[r][c] = splat_word(task.notes + r * x_stride + 1);
      const float* words = task.block + kPanel + strip * steps * kLanes;
      for (const float *x = task.x, *end = x + steps; x != end; ++x, words += kLanes) {
        Vec b[C];
        UMBEL_STRIPS b[c] = kUnsignedWeights ? load(words + c * steps * kLanes) : flip_bytes(load(words + c * steps * kLanes));
        UMBEL_UNROLL for (int i = 0; i < (R < kByteRows ? C : 1); ++i) ahead.step();
        UMBEL_ROWS {
          const Vec a = splat_word(x + r * x_stride);
          UMBEL_STRIPS tile.sums[r][c] = add_byte_products(a, b[c], tile.sums[r][c]);
        }
      }
      const float *const scales = task.block + strip * kLanes, *const notes = task.notes;
      float* const total = task.total + strip * kLanes;
      UMBEL_ROWS {
        const Vec row_scale = splat(notes[r * x_stride]);
        UMBEL_STRIPS add_scaled(tile.sums[r][c], load(scales + c * kLanes), row_scale, kFirst, total + r * kPanel + c * kLanes);
      }
    }
  }
  task.ahead = ahead;
}

inline void panel_of_bytes(const Product& job, const Packed& weight, Index first_row, Index rows, Index panel,
                           const float* after, float* total) {
  const Index all_steps = byte_steps(weight.inputs), tiles = rows / kByteRows, left = rows % kByteRows;
  const Index prefetches = kBlock / 4 * (tiles * kPanelStrips / strips_for(kByteRows) + (left ? kPanelStrips : 0));
  const Index prefetch_stride = ((kBlock + 4) * kPanel + prefetches - 1) / prefetches;
  const float* const x = job.x.data + first_row * job.x.stride;
  const float* block = panel_of(weight, panel);
  for (Index start = 0, number = 0; start < all_steps; start += kBlock / 4, ++number) {
    const Index steps = smaller<Index>(kBlock / 4, all_steps - start);
    const float* const next_block = block + (steps + 1) * kPanel;
    const Prefetcher ahead{uintptr_t(start + steps < all_steps ? next_block : after), prefetch_stride};
    ByteTask task{x + start, x + all_steps + 2 * number, job.x.stride, block, steps, total, ahead};
    auto run = [&](auto count, Index times) {
      start ? block_of_bytes<count.value, false>(task, times) : block_of_bytes<count.value, true>(task, times);
    };
    run(Constant<kByteRows>{}, tiles);
    if (left) with_rows<kByteRows - 1>(left, [&](auto count) { run(count, 1); });
    block = next_block;
  }
}

}  // namespace
}  // namespace umbel
