// Tree attention: one online softmax per query, over pages aligned to depth in the query's path.
// Queries that share a page pass over it together, whichever nodes they belong to.
#pragma once

#include "functions.h"
#include "tile.h"

namespace umbel {
namespace {

// The keys of one page that each query of a tile sees: [first, end).
struct Visible {
  Index first[kTileRows], end[kTileRows];
};

// A query's running softmax. `top` is the largest score so far; the sums are relative to it.
struct Softmax {
  float sums[kLanes];
  float top;
  float rescale;  // what the last page did to the earlier sums
  float padding[kLanes - 2];
};

template <int R>
__attribute__((noinline)) void score_page(const float* q, Index q_stride, const float* keys, Index head_dim,
                                          Prefetcher& ahead, float* scores) {
  constexpr int C = strips_for(R);
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    tile.template multiply<(C + 1) / 2>(q, q_stride, keys + strip * head_dim * kLanes, head_dim * kLanes, head_dim, ahead);
    tile.flush(scores + strip * kLanes, true);
  }
}

// Turns one query's scores into weights, in place.
UMBEL_INLINE void weigh(float* scores, Index first, Index end, Softmax& softmax) {
  constexpr int C = kPanelStrips;
  Vec s[C];
  UMBEL_STRIPS s[c] = load(scores + c * kLanes);
  if (end - first < kPage) {
    const Vec hidden = splat(-kInfinity);
    UMBEL_STRIPS {
      const Vec key = lane_numbers() + splat(c * kLanes);
      s[c] = if_less(key, splat(first), hidden, if_less(key, splat(end), s[c], hidden));
    }
  }
  const Vec tops = max(max(s[0], s[1]), max(s[2], s[3]));
  Vec sums = load(softmax.sums);
  float top = softmax.top;
  softmax.rescale = 1.0f;
  if (any_above(tops, top)) {
    const float old_top = top;
    softmax.top = top = max_of_lanes(tops);
    softmax.rescale = bounded_exp(old_top - top);
    sums = sums * splat(softmax.rescale);
  }
  UMBEL_STRIPS {
    s[c] = bounded_exp(s[c] - splat(top));
    store(scores + c * kLanes, s[c]);
  }
  store(softmax.sums, sums + ((s[0] + s[1]) + (s[2] + s[3])));
}

// Adds C strips of the page's values to each query's output. A hidden key is never touched.
template <int R, int C>
__attribute__((noinline)) void mix_values(const float* weights, const float* values, const Visible& visible,
                                          const Softmax* softmax, Prefetcher& ahead, float* out, Index out_stride) {
  Index first = kPage, end = 0, shared_first = 0, shared_end = kPage;
  UMBEL_ROWS {
    first = smaller(first, visible.first[r]);
    end = larger(end, visible.end[r]);
    shared_first = larger(shared_first, visible.first[r]);
    shared_end = smaller(shared_end, visible.end[r]);
  }
  shared_end = larger(shared_first, shared_end);

  Tile<R, C> tile;
  auto add_ragged = [&](Index from, Index to) __attribute__((always_inline)) {
    for (Index key = from; key < to; ++key) {
      Vec b[C];
      UMBEL_STRIPS b[c] = load(values + (c * kPage + key) * kLanes);
      UMBEL_ROWS {
        if (visible.first[r] <= key && key < visible.end[r]) tile.add_to_row(r, weights[r * kPage + key], b);
      }
    }
  };
  add_ragged(first, shared_first);
  tile.template multiply<(C + 1) / 2>(weights + shared_first, kPage, values + shared_first * kLanes, kPage * kLanes,
                                      shared_end - shared_first, ahead);
  add_ragged(shared_end, end);
  UMBEL_ROWS UMBEL_STRIPS {
    float* at = out + r * out_stride + c * kLanes;
    store(at, fma(load(at), splat(softmax[r].rescale), tile.sums[r][c]));
  }
}

inline void attention(const Attention& job, Index first_row, Index rows, Index kv_head, float* scratch) {
  const Index group = job.group, dim = job.head_dim, padded = job.padded_dim, count = rows * group;
  const Index head_floats = (dim + padded) * kPage;
  const Query* const queries = job.queries + first_row;
  float* const scores = scratch;
  float* const q = scores + kTileRows * kPage;
  float* const out = q + count * padded;
  Softmax* const softmax = reinterpret_cast<Softmax*>(out + count * padded);

  auto head_of = [&](const Rows& all, Index query) {
    return all.data + (first_row + query / group) * all.stride + (kv_head * group + query % group) * dim;
  };
  auto oldest_key = [&](Index row) { return job.window ? larger<Index>(0, queries[row].depth + 1 - job.window) : 0; };
  auto page_of = [&](Index row, Index page) -> const float* {
    const bool seen = oldest_key(row) / kPage <= page && page <= queries[row].depth / kPage;
    return seen ? queries[row].pages[page] + kv_head * head_floats : nullptr;
  };

  for (Index i = 0; i < count; ++i) {
    const float* from = head_of(job.q, i);
    for (Index d = 0; d < padded; d += kLanes) {
      store(q + i * padded + d, load(from + d, dim - d) * splat(job.scale));
      store(out + i * padded + d, splat(0.0f));
    }
    store(softmax[i].sums, splat(0.0f));
    softmax[i].top = -kInfinity;
  }

  Index first_page = INT64_MAX, last_page = 0;
  for (Index row = 0; row < rows; ++row) {
    first_page = smaller(first_page, oldest_key(row) / kPage);
    last_page = larger(last_page, queries[row].depth / kPage);
  }
  for (Index page = first_page; page <= last_page; ++page) {
    for (Index row = 0, run_end; row < rows; row = run_end) {
      const float* const keys = page_of(row, page);
      for (run_end = row + 1; run_end < rows && page_of(run_end, page) == keys;) ++run_end;
      if (!keys) continue;

      const float* const values = keys + dim * kPage;
      const float* const wanted = run_end < rows ? page_of(run_end, page) : page_of(0, page + 1);
      const Index tiles = ((run_end - row) * group + kTileRows - 1) / kTileRows;
      Prefetcher ahead{uintptr_t(wanted ? wanted : keys), wanted ? (256 + tiles - 1) / tiles : 0};
      Index tile_row = row, tile_head = 0;
      for (Index i = row * group; i < run_end * group; i += kTileRows) {
        with_rows(run_end * group - i, [&](auto tile_rows) {
          constexpr int R = tile_rows.value, C = strips_for(R);
          score_page<R>(q + i * padded, padded, keys, dim, ahead, scores);
          Visible visible;
          for (int r = 0; r < R; ++r) {
            visible.first[r] = larger<Index>(0, oldest_key(tile_row) - page * kPage);
            visible.end[r] = smaller<Index>(kPage, queries[tile_row].depth + 1 - page * kPage);
            weigh(scores + r * kPage, visible.first[r], visible.end[r], softmax[i + r]);
            if (++tile_head == group) tile_head = 0, ++tile_row;
          }
          Index d = 0;
          for (; d + C * kLanes <= padded; d += C * kLanes)
            mix_values<R, C>(scores, values + d * kPage, visible, softmax + i, ahead, out + i * padded + d, padded);
          for (; d < padded; d += kLanes)
            mix_values<R, 1>(scores, values + d * kPage, visible, softmax + i, ahead, out + i * padded + d, padded);
        });
      }
    }
  }

  for (Index i = 0; i < count; ++i) {
    const Vec total = splat(sum_of_lanes(load(softmax[i].sums)));
    float* to = head_of(job.out, i);
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load(out + i * padded + d) / total, dim - d);
  }
}

}  // namespace
}  // namespace umbel
