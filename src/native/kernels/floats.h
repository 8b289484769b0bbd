// Products in fp32 and bf16. An output is the sum, in order, of one multiply-add chain per block of inputs.
#pragma once

#include "pairs.h"
#include "tile.h"

namespace umbel {
namespace {

// One tile of rows against one block of one panel.
struct BlockTask {
  const float* x;
  Index x_stride;
  const float* weights;
  Index strip_stride;
  Index inputs;
  float* total;
  bool first;
  Prefetcher ahead;
};

template <int R, int kPrefetchesInTwoSteps>
__attribute__((noinline)) void block_of_floats(BlockTask& task) {
  constexpr int C = strips_for(R);
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    tile.template multiply<kPrefetchesInTwoSteps * Tile<R, C>::kUnrolled / 2>(
        task.x, task.x_stride, task.weights + strip * task.strip_stride, task.strip_stride, task.inputs, task.ahead);
    tile.flush(task.total + strip * kLanes, task.first);
  }
}

// The usual case. The next tile's inputs and this one's totals come into the L1 cache on the way.
__attribute__((noinline)) inline void whole_block_of_floats(BlockTask& task) {
  constexpr int R = kTileRows, C = strips_for(R);
  const Index x_stride = task.x_stride;
  Prefetcher ahead{task.ahead.address, 2 * task.ahead.stride};  // half as often as the other tiles
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    const float *x[R], *weights = task.weights + strip * kBlock * kLanes, *total = task.total;
    UMBEL_ROWS x[r] = task.x + r * x_stride;
    for (const float* end = x[0] + task.inputs; x[0] != end; total += 3 * kLanes) {
      tile.template stretch<kLanes, kBlock * kLanes>(x, weights, [&](int k, auto a, auto& b) __attribute__((always_inline)) {
        if (k % 2 == 0 && k / 2 < R) __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(a(k / 2)) + 4 * R * x_stride));
        if (k >= kLanes - 3) __builtin_prefetch(total + (kLanes - 1 - k) * kLanes);
        if (k % 4 == 1) ahead.step();
        UMBEL_ROWS tile.add_to_row(r, *a(r), b);
      });
    }
    tile.flush(task.total + strip * kLanes, task.first);
  }
  task.ahead.address = ahead.address;
}

// Widens bf16 weights in registers, which is exact. Widening competes with multiply-adds for
// ports, so with `kKeep` it leaves the floats in `widened` for the tiles that follow.
template <int R, bool kKeep>
__attribute__((noinline)) void block_of_halves(BlockTask& task, float* widened) {
  constexpr int C = strips_for(R);
  const Index x_stride = task.x_stride, strip_stride = task.strip_stride, inputs = task.inputs;
  Prefetcher ahead = task.ahead;
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    const float* x = task.x;
    const float* pairs = task.weights + strip * strip_stride;
    float* kept = widened + strip * kBlock * kLanes;
    auto add_half = [&](auto widen) __attribute__((always_inline)) {
      Vec b[C];
      UMBEL_STRIPS b[c] = widen(load(pairs + c * strip_stride));
      if (kKeep) UMBEL_STRIPS store(kept + c * kBlock * kLanes, b[c]);
      tile.add(x, x_stride, b);
      x += 1;
      kept += kLanes;
    };
    for (const float* end = pairs + inputs / 2 * kLanes; pairs != end; pairs += kLanes) {
      UMBEL_STRIPS ahead.step();
      add_half([](Vec v) { return low_half(v); });
      add_half([](Vec v) { return high_half(v); });
    }
    if (inputs & 1) add_half([](Vec v) { return low_half(v); });
    tile.flush(task.total + strip * kLanes, task.first);
  }
  task.ahead = ahead;
}

template <int R>
__attribute__((noinline)) void block_of_pairs(BlockTask& task) {
  constexpr int C = strips_for(R);
  const Index x_stride = task.x_stride, strip_stride = task.strip_stride, steps = (task.inputs + 1) / 2;
  Prefetcher ahead = task.ahead;
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    const float* pairs = task.weights + strip * strip_stride;
    for (const float *x = task.x, *end = x + steps; x != end; ++x, pairs += kLanes) {
      Vec b[C];
      UMBEL_STRIPS b[c] = load(pairs + c * strip_stride);
      UMBEL_UNROLL for (int i = 0; i < (C + 1) / 2; ++i) ahead.step();
      UMBEL_ROWS {
        const Vec a = splat_word(x + r * x_stride);
        UMBEL_STRIPS tile.sums[r][c] = add_pair_products(a, b[c], tile.sums[r][c]);
      }
    }
    tile.flush(task.total + strip * kLanes, task.first);
  }
  task.ahead = ahead;
}

// total[row] = x[row] · one panel of `weight`, while the start of the panel `after` is fetched.
inline void panel_of_floats(const Product& job, const Packed& weight, Index first_row, Index rows, Index panel,
                           const float* after, float* widened, float* total) {
  const bool paired = weight.form == Form::kPairs, x_paired = job.form == Form::kPairs;
  const Index tiles = (rows + kTileRows - 1) / kTileRows;
  const Index block_bytes = kBlock * kPanel * (paired ? 2 : 4);
  const Index prefetches = kBlock / 2 * (x_paired ? 2 * tiles : kPanelStrips + (tiles - 1) * kPanelStrips / strips_for(kTileRows));
  const Index prefetch_stride = (block_bytes + prefetches - 1) / prefetches;
  const float* block = panel_of(weight, panel);
  const Destination destination{job, first_row, panel * kPanel};
  for (Index start = 0; start < weight.inputs; start += kBlock) {
    const Index inputs = smaller<Index>(kBlock, weight.inputs - start);
    const Index strip_stride = (paired ? (inputs + 1) / 2 : inputs) * kLanes;
    const float* next_block = block + kPanelStrips * strip_stride;
    const float* wanted = start + inputs < weight.inputs ? next_block : after;
    const float* x = job.x.data + first_row * job.x.stride + (x_paired ? start / 2 : start);
    BlockTask task{x, job.x.stride, block, strip_stride, inputs, total, start == 0, {uintptr_t(wanted), prefetch_stride}};
    for (Index row = 0; row < rows; row += kTileRows) {
      with_rows(rows - row, [&](auto count) {
        constexpr int R = count.value;
        if (&weight == job.weight) destination.fetch(row, R, start / kBlock);
        if constexpr (kHasPairProducts) {
          if (x_paired) return block_of_pairs<R>(task);
        }
        const bool usual = R == kTileRows && inputs % kLanes == 0 && task.strip_stride == kBlock * kLanes;
        if (row > 0) return usual ? whole_block_of_floats(task) : block_of_floats<R, 1>(task);
        if (!paired) return block_of_floats<R, strips_for(R)>(task);
        if (tiles == 1) return block_of_halves<R, false>(task, widened);
        block_of_halves<kTileRows, true>(task, widened);
        task.weights = widened;
        task.strip_stride = kBlock * kLanes;
      });
      task.x += kTileRows * job.x.stride;
      task.total += kTileRows * kPanel;
    }
    block = next_block;
  }
}

}  // namespace
}  // namespace umbel
