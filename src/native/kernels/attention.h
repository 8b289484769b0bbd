// Tree attention in fp32: for each query and segment of its path, an online softmax over pages aligned to depth.
// Queries that share a page pass over it together, whichever nodes they belong to.
//
// Order: a score is one chain of multiply-adds over the channels. A page's weighted values are one chain over its
// visible keys, oldest first, and its weights are summed by lanes. Pages join their segment's sums in turn, segments
// are merged in turn, and the lanes are folded last.
#pragma once

#include "softmax.h"

namespace umbel {
namespace {

// The keys of one page that each query of a tile sees, as ranges [first, end).
struct Visible {
  Index first[kTileRows], end[kTileRows];
  // Some query sees the keys [any_first, any_end), and every query sees [all_first, all_end).
  Index any_first = 0, all_first = 0, all_end = kPage, any_end = kPage;

  // Notes query r's range, cut to the page. Queries come in order, from 0.
  UMBEL_INLINE void add(int r, Index from, Index to) {
    from = larger<Index>(0, from);
    first[r] = from;
    to = smaller<Index>(kPage, to);
    end[r] = to;
    any_first = r ? smaller(any_first, from) : from;
    any_end = r ? larger(any_end, to) : to;
    all_first = larger(all_first, from);
    all_end = smaller(all_end, to);
  }
};

// Computes R queries' scores for a whole page: [query][key]. `q` is [strip of channels][query][lane], so that a tile's
// rows lie a constant apart, and `queries` counts all of the batch's.
template <int R>
UMBEL_NOINLINE void score_page(const float* q, Index queries, const float* keys, Index head_dim, Prefetcher& ahead,
                               float* scores) {
  constexpr int C = strips_for(R);
  constexpr int kStrip = kLanes * kLanes;  // the floats of 16 keys by 16 channels
  Prefetcher local = ahead;
  for (int strip = 0; strip < kPanelStrips; strip += C) {
    Tile<R, C> tile;
    const float* a = q;
    const float* b = keys + strip * kStrip;
    Index left = head_dim;
    for (; left >= kLanes; left -= kLanes, a += queries * kLanes, b += kPanelStrips * kStrip) {
      UMBEL_FOR(k, kLanes) {
        // A full tile has room for only one prefetch in four steps.
        UMBEL_FOR(i, (R < kTileRows ? C : k % 4 == 0)) local.step();
        tile.add(a + k, kLanes, b + k * kLanes, kStrip);
      }
    }
    UMBEL_KEEP_ROLLED
    for (Index k = 0; k < left; ++k) tile.add(a + k, kLanes, b + k * kLanes, kStrip);
    tile.flush(scores + strip * kLanes, true);
  }
  ahead = local;
}

// Turns a tile's scores into weights, in place, and adds them to each query's softmax.
template <int R>
UMBEL_INLINE void weigh(float* scores, Softmax* softmax, float* out, Index padded_dim) {
  constexpr int C = kPanelStrips;
  // The vectors whose powers are taken together: as many as the registers hold, up to two queries' worth.
  constexpr int kAtOnce = kRegisters == 1 ? (R % 2 ? C : 2 * C) : 2;
  constexpr int kStride = kAtOnce > C ? kAtOnce : C;
  UMBEL_FOR(r, R) {
    const float* const s = scores + r * kPage;
    const Vec tops = highest_scores(s);
    if (any_above(tops, softmax[r].top + kSlack)) [[unlikely]]
      raise_top(max_of_lanes(tops), softmax[r], out + r * padded_dim, padded_dim);
  }
  UMBEL_KEEP_ROLLED
  for (int first = 0; first < R * C; first += kStride) {
    UMBEL_UNROLL
    for (int at = 0; at < kStride; at += kAtOnce) {
      Softmax* const queries = softmax + first / C;
      float* const lanes = scores + (first + at) * kLanes;
      Vec s[kAtOnce];
      UMBEL_FOR(i, kAtOnce) s[i] = load(lanes + i * kLanes) - splat(queries[i / C].top);
      bounded_exp2(s);
      UMBEL_FOR(i, kAtOnce) store(lanes + i * kLanes, s[i]);
      UMBEL_UNROLL
      for (int i = 0; i < kAtOnce; i += 2) store(queries[i / C].sums, load(queries[i / C].sums) + (s[i] + s[i + 1]));
    }
  }
}

// Adds C strips of the page's values to each query's output. A hidden key is never touched.
template <int R, int C>
UMBEL_NOINLINE void mix_values(const float* weights, const float* values, const Visible& visible, Prefetcher& ahead,
                               float* out, Index out_stride) {
  Tile<R, C> tile;
  // For the keys that only some of the queries see.
  auto add_ragged = [&](Index from, Index to) UMBEL_INLINE_LAMBDA {
    for (Index key = from; key < to; ++key) {
      Vec b[C];
      UMBEL_FOR(c, C) b[c] = load(values + (c * kPage + key) * kLanes);
      UMBEL_FOR(r, R) {
        if (visible.first[r] <= key && key < visible.end[r]) tile.add_to_row(r, weights[r * kPage + key], b);
      }
    }
  };
  const Index first = visible.all_first;
  const Index end = larger(first, visible.all_end);
  add_ragged(visible.any_first, first);
  constexpr int kPrefetches = R < kTileRows ? 2 * C : 2;
  tile.template multiply<kPrefetches>(weights + first, kPage, values + first * kLanes, kPage * kLanes, end - first,
                                      ahead);
  add_ragged(end, visible.any_end);
  UMBEL_FOR(r, R)
    UMBEL_FOR(c, C) {
      float* at = out + r * out_stride + c * kLanes;
      store(at, load(at) + tile.sums[r][c]);
    }
}

// Copies a batch's queries into the order that score_page reads.
inline void gather_queries(const AttentionJob& job, QueryBatch batch, float* q) {
  const Index count = batch.rows * job.group;
  const Index dim = job.head_dim;
  const Vec scale = splat(job.scale * kLog2OfE);
  for_each_query(job, batch, job.q, [&](Index i, const float* from) {
    for (Index d = 0; d < dim; d += kLanes) store(q + d * count + i * kLanes, load(from + d, dim - d) * scale);
  });
}

// Computes a batch's partial result over one segment of each query's path.
inline void attend_segment(const AttentionJob& job, QueryBatch batch, Index segment, float* q, float* out) {
  const Index group = job.group;
  const Index dim = job.head_dim;
  const Index padded = job.padded_dim;
  const Index count = batch.rows * group;
  const KeyRange* const ranges = job.ranges + batch.first_row;
  Softmax* const softmax = softmax_of(job, batch, out);
  alignas(64) float scores[kTileRows * kPage];

  clear_part(job, batch, segment, out);
  for_each_run(job, batch, segment, [&](const PageRun run) UMBEL_INLINE_LAMBDA {
    const float* const keys = run.head;
    const float* const values = keys + padded * kPage;

    // The run's prefetches together should just cover the page that is read next.
    const Index tiles = ((run.end_row - run.first_row) * group + kTileRows - 1) / kTileRows;
    const Index prefetches = tiles * padded / 2 * kPanelStrips / strips_for(kTileRows);
    const Index stride = smaller<Index>(64, (4 * job.head_words + prefetches - 1) / prefetches);
    Prefetcher ahead{uintptr_t(run.next_head ? run.next_head : keys), run.next_head ? stride : 0};

    // The row and head of the next query to be masked, kept to spare a division.
    Index tile_row = run.first_row, tile_head = 0;
    for (Index i = run.first_row * group; i < run.end_row * group; i += kTileRows) {
      with_rows(run.end_row * group - i, [&](auto tile_rows) {
        constexpr int R = tile_rows.value;
        constexpr int C = strips_for(R);
        score_page<R>(q + i * kLanes, count, keys, dim, ahead, scores);
        Visible visible;
        for (int r = 0; r < R && !run.whole; ++r) {
          visible.add(r, ranges[tile_row].oldest - run.first_depth, ranges[tile_row].newest + 1 - run.first_depth);
          hide_keys(scores + r * kPage, visible.first[r], visible.end[r]);
          if (++tile_head == group) {
            tile_head = 0;
            ++tile_row;
          }
        }
        weigh<R>(scores, softmax + i, out + i * padded, padded);
        Index d = 0;
        for (; d + C * kLanes <= padded; d += C * kLanes)
          mix_values<R, C>(scores, values + d * kPage, visible, ahead, out + i * padded + d, padded);
        for (; d < padded; d += kLanes)
          mix_values<R, 1>(scores, values + d * kPage, visible, ahead, out + i * padded + d, padded);
      });
    }
  });
}

// Merges one segment's partial result into that of all earlier segments.
inline void merge_segment(const AttentionJob& job, QueryBatch batch, float* part, float* total) {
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

// Divides each query's output by its softmax's sum, and writes it to the job's rows.
inline void scatter_outputs(const AttentionJob& job, QueryBatch batch, float* total) {
  const Softmax* const softmax = softmax_of(job, batch, total);
  const Index dim = job.head_dim;
  const Index padded = job.padded_dim;
  for_each_query(job, batch, job.out, [&](Index i, float* to) {
    const Vec share = splat(1.0f / sum_of_lanes(load(softmax[i].sums)));
    for (Index d = 0; d < dim; d += kLanes) store(to + d, load(total + i * padded + d) * share, dim - d);
  });
}

}  // namespace
}  // namespace umbel
