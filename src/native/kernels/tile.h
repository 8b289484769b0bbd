// The register tile that matrix products and attention share: R rows by C strips of sums.
#pragma once

#include "simd.h"

namespace umbel {
namespace {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body` with `rows` (1 to kTileRows) as a compile-time constant.
template <int R = kTileRows, class Body>
UMBEL_INLINE void with_rows(Index rows, Body body) {
  if constexpr (R == 1) body(Constant<1>{});
  else if (rows >= R) body(Constant<R>{});
  else with_rows<R - 1>(rows, body);
}

// As many strips as leave registers for the operands.
constexpr int strips_for(int rows) { return kRegisters == 1 || rows == 1 ? 4 : rows == 2 ? 2 : 1; }

// Walks over memory that will be needed soon, a little on each step of a tile.
struct Prefetcher {
  uintptr_t address;
  Index stride;
  UMBEL_INLINE void step() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

inline const float* panel_of(const Packed& weight, Index panel) {
  return reinterpret_cast<const float*>(weight.words) + panel * weight.steps * kPanel;
}

#define UMBEL_ROWS UMBEL_UNROLL for (int r = 0; r < R; ++r)
#define UMBEL_STRIPS UMBEL_UNROLL for (int c = 0; c < C; ++c)

template <int R, int C>
struct Tile {
  Vec sums[R][C];

  UMBEL_INLINE Tile() { UMBEL_ROWS UMBEL_STRIPS sums[r][c] = splat(0.0f); }

  UMBEL_INLINE void add_to_row(int r, float a, const Vec (&b)[C]) {
    const Vec factor = splat(a);
    UMBEL_STRIPS sums[r][c] = fma(factor, b[c], sums[r][c]);
  }

  UMBEL_INLINE void add(const float* a, Index a_stride, const Vec (&b)[C]) {
    UMBEL_ROWS add_to_row(r, a[r * a_stride], b);
  }

  UMBEL_INLINE void add(const float* a, Index a_stride, const float* b, Index strip_stride) {
    Vec strips[C];
    UMBEL_STRIPS strips[c] = load(b + c * strip_stride);
    add(a, a_stride, strips);
  }

  // sums[r][c] += a[r][k] · b[c][k] for k = 0 .. steps - 1, in that order.
  template <int kPrefetches = 1>
  UMBEL_INLINE void multiply(const float* a, Index a_stride, const float* b, Index strip_stride, Index steps,
                             Prefetcher& ahead) {
    Prefetcher local = ahead;
    for (const float* end = a + (steps & ~Index{1}); a != end; a += 2, b += 2 * kLanes) {
      UMBEL_UNROLL for (int i = 0; i < kPrefetches; ++i) local.step();
      add(a, a_stride, b, strip_stride);
      add(a + 1, a_stride, b + kLanes, strip_stride);
    }
    if (steps & 1) add(a, a_stride, b, strip_stride);
    ahead = local;
  }

  // Writes, or adds, the sums to rows of kPanel floats.
  UMBEL_INLINE void flush(float* total, bool first) const {
    if (first) {
      UMBEL_ROWS UMBEL_STRIPS store(total + r * kPanel + c * kLanes, sums[r][c]);
    } else {
      UMBEL_ROWS UMBEL_STRIPS {
        float* at = total + r * kPanel + c * kLanes;
        store(at, load(at) + sums[r][c]);
      }
    }
  }
};

}  // namespace
}  // namespace umbel
