// What attention shares at every precision: each query's running softmax, and the walk over a batch's pages.
#pragma once

#include "functions.h"
#include "tile.h"

namespace umbel {
namespace {

constexpr float kLog2OfE = 1.44269504f;  // as a factor of the scores, it makes a softmax one of powers of two
constexpr float kSlack = 12;             // how far a score may pass its softmax's `top`, which spares most rescaling

// A query's running softmax, in powers of two. The sums are relative to `top`.
struct Softmax {
  float sums[kLanes];
  float top;
  float seen;  // 1 if the query has any key in it
  float padding[kLanes - 2];
};

// Gives the highest of a query's scores for a page, lane by lane.
UMBEL_INLINE Vec highest_scores(const float* s) {
  return max(max(load(s), load(s + kLanes)), max(load(s + 2 * kLanes), load(s + 3 * kLanes)));
}

// Sets one query's scores outside [first, end) to −∞.
inline void hide_keys(float* scores, Index first, Index end) {
  const Vec hidden = splat(-kInfinity);
  for (int at = 0; at < kPage; at += kLanes) {
    const Vec key = lane_numbers() + splat(at);
    store(scores + at, if_less(key, splat(first), hidden, if_less(key, splat(end), load(scores + at), hidden)));
  }
}

// Moves a query's softmax to a higher top. What it has summed so far shrinks to fit.
inline void raise_top(float top, Softmax& softmax, float* out, Index padded_dim) {
  if (softmax.top > -kInfinity) {
    const Vec rescale = splat(bounded_exp2(softmax.top - top));
    store(softmax.sums, load(softmax.sums) * rescale);
    for (Index d = 0; d < padded_dim; d += kLanes) store(out + d, load(out + d) * rescale);
  }
  softmax.top = top;
}

// Calls visit(the query's number, its head in `all`) for each query, and prefetches the same head four rows on.
template <class Visit>
UMBEL_INLINE void for_each_query(const AttentionJob& job, QueryBatch batch, const Rows& all, Visit visit) {
  for (Index row = 0, i = 0; row < batch.rows; ++row) {
    float* head = all.data + (batch.first_row + row) * all.stride + batch.kv_head * job.group * job.head_dim;
    for (Index end = i + job.group; i < end; ++i, head += job.head_dim) {
      for (Index d = 0; d < job.head_dim; d += kLanes)
        __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(head + d) + 4 * sizeof(float) * all.stride));
      visit(i, head);
    }
  }
}

// Finds the softmaxes of a partial result, which follow its queries' outputs.
inline Softmax* softmax_of(const AttentionJob& job, QueryBatch batch, float* part) {
  return reinterpret_cast<Softmax*>(part + batch.rows * job.group * job.padded_dim);
}

// Starts a partial result, in which every query has nothing summed.
UMBEL_INLINE void clear_part(const AttentionJob& job, QueryBatch batch, Index segment, float* out) {
  const KeyRange* const ranges = job.ranges + batch.first_row;
  const Index padded = job.padded_dim;
  Softmax* const softmax = softmax_of(job, batch, out);
  for (Index row = 0, i = 0; row < batch.rows; ++row) {
    for (Index end = i + job.group; i < end; ++i) {
      for (Index d = 0; d < padded; d += kLanes) store(out + i * padded + d, splat(0.0f));
      store(softmax[i].sums, splat(0.0f));
      softmax[i].top = -kInfinity;
      softmax[i].seen = ranges[row].oldest / kSegment <= segment && segment <= ranges[row].newest / kSegment;
    }
  }
}

// The consecutive rows of a batch whose paths share a page.
struct PageRun {
  Index first_row, end_row;  // counted within the batch
  Index first_depth;         // of the page
  const float* head;         // the batch's head in the page
  const float* next_head;    // the one that is read next, or null
  bool whole;                // whether every row sees every key
};

// Calls visit(run) for each run of each page of a segment, oldest page first.
template <class Visit>
UMBEL_INLINE void for_each_run(const AttentionJob& job, QueryBatch batch, Index segment, Visit visit) {
  const KeyRange* const ranges = job.ranges + batch.first_row;
  const Index rows = batch.rows;

  // The batch's head in a page of the row's path, or null if the row sees none of that page.
  auto head_of = [&](Index row, Index page) -> const float* {
    const bool seen = ranges[row].oldest < (page + 1) * kPage && page * kPage <= ranges[row].newest;
    return seen ? ranges[row].pages[page] + batch.kv_head * job.head_words : nullptr;
  };

  Index newest = 0;
  for (Index row = 0; row < rows; ++row) newest = larger(newest, ranges[row].newest);
  const Index end_page = smaller(newest / kPage + 1, (segment + 1) * kSegment / kPage);
  for (Index page = segment * kSegment / kPage; page < end_page; ++page) {
    for (Index row = 0, end; row < rows; row = end) {
      const float* const head = head_of(row, page);
      end = row + 1;
      while (end < rows && head_of(end, page) == head) ++end;
      if (!head) continue;
      bool whole = true;
      for (Index other = row; other < end; ++other)
        whole &= ranges[other].oldest <= page * kPage && (page + 1) * kPage <= ranges[other].newest + 1;
      visit(PageRun{
          .first_row = row,
          .end_row = end,
          .first_depth = page * kPage,
          .head = head,
          .next_head = end < rows ? head_of(end, page) : head_of(0, page + 1),
          .whole = whole,
      });
    }
  }
}

}  // namespace
}  // namespace umbel
