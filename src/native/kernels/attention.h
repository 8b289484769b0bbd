// Tree attention: for each query and segment of its path, an online softmax over pages aligned to depth.
// Queries that share a page pass over it together, whichever nodes they belong to.
#pragma once

#include "functions.h"
#include "tile.h"

namespace umbel {
namespace {

// The keys of one page that each query of a tile sees: [first, end).
struct Visible {
  Index first[kTileRows], end[kTileRows];
  Index any_first = 0, all_first = 0, all_end = kPage, any_end = kPage;  // seen by any query, and by all

  UMBEL_INLINE void add(int r, Index from, Index to) {
    from = first[r] = larger<Index>(0, from), to = end[r] = smaller<Index>(kPage, to);
    any_first = r ? smaller(any_first, from) : from, any_end = r ? larger(any_end, to) : to;
    all_first = larger(all_first, from), all_end = smaller(all_end, to);
  }
};

constexpr float kSlack = 12;  // spares most rescaling

// A query's running softmax, in powers of two. The sums are relative to `top`, which no score passes by over kSlack.
struct Softmax {
  float sums[kLanes];
  float top;
  float seen;  // 1 if the query has any key in it
  float padding[kLanes - 2];
};

// `q` is [strip of channels][query][lane], so that rows lie a constant apart.
template <int R>
__attribute__((noinline)) void score_page(const float* q, Index queries, const float* keys, Index head_dim,
                                          Prefetcher& ahead, float* scores) {
  constexpr int C = strips_for(R), kStrip = kLanes * kLanes;
  Prefetcher local = ahead;
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    const float *a = q, *b = keys + strip * kStrip;
    Index left = head_dim;
    for (; left >= kLanes; left -= kLanes, a += queries * kLanes, b += kPanelStrips * kStrip) {
      UMBEL_UNROLL for (int k = 0; k < kLanes; ++k) {
        UMBEL_UNROLL for (int i = 0; i < (R < kTileRows ? C : k % 4 == 0); ++i) local.step();
        tile.add(a + k, kLanes, b + k * kLanes, kStrip);
      }
    }
    _Pragma("GCC unroll 1") for (Index k = 0; k < left; ++k) tile.add(a + k, kLanes, b + k * kLanes, kStrip);
    tile.flush(scores + strip * kLanes, true);
  }
  ahead = local;
}

inline void hide_keys(float* scores, Index first, Index end) {
  const Vec hidden = splat(-kInfinity);
  for (int at = 0; at < kPage; at += kLanes) {
    const Vec key = lane_numbers() + splat(at);
    store(scores + at, if_less(key, splat(first), hidden, if_less(key, splat(end), load(scores + at), hidden)));
  }
}

// What a query has summed so far shrinks to fit the new top.
inline void raise_top(float top, Softmax& softmax, float* out, Index padded_dim) {
  if (softmax.top > -kInfinity) {
    const Vec rescale = splat(bounded_exp2(softmax.top - top));
    store(softmax.sums, load(softmax.sums) * rescale);
    for (Index d = 0; d < padded_dim; d += kLanes) store(out + d, load(out + d) * rescale);
  }
  softmax.top = top;
}

// Turns a tile's scores into weights, in place.
template <int R>
UMBEL_INLINE void weigh(float* scores, Softmax* softmax, float* out, Index padded_dim) {
  constexpr int C = kPanelStrips, kAtOnce = kRegisters == 1 ? (R % 2 ? C : 2 * C) : 2, kStride = kAtOnce > C ? kAtOnce : C;
  UMBEL_ROWS {
    const float* const s = scores + r * kPage;
    const Vec tops = max(max(load(s), load(s + kLanes)), max(load(s + 2 * kLanes), load(s + 3 * kLanes)));
    if (any_above(tops, softmax[r].top + kSlack)) [[unlikely]]
      raise_top(max_of_lanes(tops), softmax[r], out + r * padded_dim, padded_dim);
  }
  _Pragma("GCC unroll 1") for (int first = 0; first < R * C; first += kStride) {
    UMBEL_UNROLL for (int at = 0; at < kStride; at += kAtOnce) {
      Softmax* const own = softmax + first / C;
      float* const lanes = scores + (first + at) * kLanes;
      Vec s[kAtOnce];
      UMBEL_UNROLL for (int i = 0; i < kAtOnce; ++i) s[i] = load(lanes + i * kLanes) - splat(own[i / C].top);
      bounded_exp2(s);
      UMBEL_UNROLL for (int i = 0; i < kAtOnce; ++i) store(lanes + i * kLanes, s[i]);
      UMBEL_UNROLL for (int i = 0; i < kAtOnce; i += 2) store(own[i / C].sums, load(own[i / C].sums) + (s[i] + s[i + 1]));
    }
  }
}

// Adds C strips of the page's values to each query's output. A hidden key is never touched.
template <int R, int C>
__attribute__((noinline)) void mix_values(const float* weights, const float* values, const Visible& visible,
                                          Prefetcher& ahead, float* out, Index out_stride) {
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
  const Index first = visible.all_first, end = larger(first, visible.all_end);
  add_ragged(visible.any_first, first);
  tile.template multiply<R < kTileRows ? 2 * C : 2>(weights + first, kPage, values + first * kLanes, kPage * kLanes,
                                                    end - first, ahead);
  add_ragged(end, visible.any_end);
  UMBEL_ROWS UMBEL_STRIPS {
    float* at = out + r * out_stride + c * kLanes;
    store(at, load(at) + tile.sums[r][c]);
  }
}

// Calls visit(query, its head in `all`), and fetches a later row's.
template <class Visit>
UMBEL_INLINE void for_each_query(const Attention& job, Batch batch, const Rows& all, Visit visit) {
  for (Index row = 0, i = 0; row < batch.rows; ++row) {
    float* head = all.data + (batch.first_row + row) * all.stride + batch.kv_head * job.group * job.head_dim;
    for (Index end = i + job.group; i < end; ++i, head += job.head_dim) {
      for (Index d = 0; d < job.head_dim; d += kLanes)
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(head + d) + 4 * sizeof(float) * all.stride));
      visit(i, head);
    }
  }
}

// A part is its queries' outputs, then their softmaxes.
inline Softmax* softmax_of(const Attention& job, Batch batch, float* part) {
  return reinterpret_cast<Softmax*>(part + batch.rows * job.group * job.padded_dim);
}

inline void gather_queries(const Attention& job, Batch batch, float* q) {
  const Index count = batch.rows * job.group, dim = job.head_dim;
  const Vec scale = splat(job.scale * 1.44269504f);
  for_each_query(job, batch, job.q, [&](Index i, const float* from) {
    for (Index d = 0; d < dim; d += kLanes) store(q + d * count + i * kLanes, load(from + d, dim - d) * scale);
  });
}

inline void attend_segment(const Attention& job, Batch batch, Index segment, const float* q, float* out) {
  const Index group = job.group, dim = job.head_dim, padded = job.padded_dim, rows = batch.rows, count = rows * group;
  const Index head_floats = 2 * padded * kPage, first_page = segment * kSegment / kPage;
  const Query* const queries = job.queries + batch.first_row;
  Softmax* const softmax = softmax_of(job, batch, out);
  alignas(64) float scores[kTileRows * kPage];

  auto page_of = [&](Index row, Index page) -> const float* {
    const bool seen = queries[row].oldest / kPage <= page && page <= queries[row].newest / kPage;
    return seen ? queries[row].pages[page] + batch.kv_head * head_floats : nullptr;
  };

  Index last_page = 0;
  for (Index row = 0, i = 0; row < rows; ++row) {
    last_page = larger(last_page, queries[row].newest / kPage);
    for (Index end = i + group; i < end; ++i) {
      for (Index d = 0; d < padded; d += kLanes) store(out + i * padded + d, splat(0.0f));
      store(softmax[i].sums, splat(0.0f));
      softmax[i].top = -kInfinity;
      softmax[i].seen = queries[row].oldest / kSegment <= segment && segment <= queries[row].newest / kSegment;
    }
  }
  for (Index page = first_page; page < smaller(last_page + 1, first_page + kSegment / kPage); ++page) {
    for (Index row = 0, run_end; row < rows; row = run_end) {
      const float* const keys = page_of(row, page);
      for (run_end = row + 1; run_end < rows && page_of(run_end, page) == keys;) ++run_end;
      if (!keys) continue;

      const float* const values = keys + padded * kPage;
      const float* const wanted = run_end < rows ? page_of(run_end, page) : page_of(0, page + 1);
      const Index tiles = ((run_end - row) * group + kTileRows - 1) / kTileRows;
      const Index prefetches = tiles * padded / 2 * kPanelStrips / strips_for(kTileRows);
      const Index stride = smaller<Index>(64, (4 * head_floats + prefetches - 1) / prefetches);
      Prefetcher ahead{uintptr_t(wanted ? wanted : keys), wanted ? stride : 0};
      bool whole = true;  // every query sees every key
      for (Index each = row; each < run_end; ++each)
        whole &= queries[each].oldest <= page * kPage && (page + 1) * kPage <= queries[each].newest + 1;
      Index tile_row = row, tile_head = 0;
      for (Index i = row * group; i < run_end * group; i += kTileRows) {
        with_rows(run_end * group - i, [&](auto tile_rows) {
          constexpr int R = tile_rows.value, C = strips_for(R);
          score_page<R>(q + i * kLanes, count, keys, dim, ahead, scores);
          Visible visible;
          for (int r = 0; r < R && !whole; ++r) {
            visible.add(r, queries[tile_row].oldest - page * kPage, queries[tile_row].newest + 1 - page * kPage);
            hide_keys(scores + r * kPage, visible.first[r], visible.end[r]);
            if (++tile_head == group) tile_head = 0, ++tile_row;
          }
          weigh<R>(scores, softmax + i, out + i * padded, padded);
          Index d = 0;
          for (; d + C * kLanes <= padded; d += C * kLanes)
            mix_values<R, C>(scores, values + d * kPage, visible, ahead, out + i * padded + d, padded);
          for (; d < padded; d += kLanes)
            mix_values<R, 1>(scores, values + d * kPage, visible, ahead, out + i * padded + d, padded);
        });
      }
    }
  }
}

inline void merge_segment(const Attention& job, Batch batch, float* part, float* total) {
  const Index padded = job.padded_dim;
  const Softmax* from = softmax_of(job, batch, part);
  Softmax* to = softmax_of(job, batch, total);
  for (Index i = 0; i < batch.rows * job.group; ++i, ++from, ++to, part += padded, total += padded) {
    if (!from->seen) continue;
    if (!to->seen) {
      *to = *from;
      __builtin_memcpy(total, part, padded * sizeof(float));
      continue;
    }
    if (from->top > to->top) raise_top(from->top, *to, total, padded);
    const Vec rescale = splat(bounded_exp2(from->top - to->top));
    store(to->sums, fma(load(from->sums), rescale, load(to->sums)));
    for (Index d = 0; d < padded; d += kLanes) store(total + d, fma(load(part + d), rescale, load(total + d)));
  }
}

inline void scatter_outputs(const Attention& job, Batch batch, float* total) {
  const Softmax* const softmax = softmax_of(job, batch, total);
  const Index dim = job.head_dim, padded = job.padded_dim;
  for_each_query(job, batch, job.out, [&](Index i, float* to) {
    const Vec share = splat(1.0f / sum_of_lanes(load(softmax[i].sums)));
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load(total + i * padded + d) * share, dim - d);
  });
}

}  // namespace
}  // namespace umbel
