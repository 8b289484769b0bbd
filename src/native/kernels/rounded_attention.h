// Tree attention over pages in bf16 or int8. `Pages` is Bf16Pages, WideBf16Pages or Int8Pages.
//
// A query weighs a page's keys relative to its highest score in that page, so the rounded weights depend on that query
// and page alone. The page's sums then join the query's running softmax, with one factor.
// Order: as in attention.h, with two or four channels or keys in each step.
#pragma once

#include "bf16_pages.h"
#include "int8_avx2.h"
#include "int8_pages.h"
#include "softmax.h"

namespace umbel {
namespace {

constexpr int kSquad = kLanes;  // the queries that pass over a page together; one vector holds a number for each
constexpr int kQueryRows = 4;   // of a tile
constexpr int kStepsAtOnce = 4;

// The floats that hold one query's rounded weights for a page.
template <class Pages>
constexpr int kWeightFloats = Pages::kValueSteps * Pages::kFloatsPerStep;

// Counts the floats from one rounded query to the next.
template <class Pages>
Index query_stride(const AttentionJob& job) {
  return Pages::key_steps(job.padded_dim) * Pages::kFloatsPerStep + Pages::kQueryNotes;
}

template <class Pages>
void gather_rounded_queries(const AttentionJob& job, QueryBatch batch, float* q) {
  const Index stride = query_stride<Pages>(job);
  const Index count = batch.rows * job.group;
  Heads heads{.dim = job.head_dim};
  for_each_query(job, batch, job.q, [&](Index i, const float* from) {
    heads.at[heads.count++] = from;
    if (heads.count < kLanes && i + 1 < count) return;
    Pages::round_queries(heads, job.scale * kLog2OfE, q + (i + 1 - heads.count) * stride, stride);
    heads.count = 0;
  });
}

// Computes R queries' scores for a whole page: [query][key].
template <class Pages, int R>
UMBEL_NOINLINE void score_rounded_page(const float* q, const float* keys, Index steps, float* scores) {
  constexpr int C = strips_for(R);
  const Index query_floats = steps * Pages::kFloatsPerStep;
  const Index stride = query_floats + Pages::kQueryNotes;
  const float* const notes = keys + 2 * steps * kPage;
  UMBEL_KEEP_ROLLED
  for (int first = 0; first < kPage; first += C * kLanes) {
    Vec sums[R][C];
    const float* queries[R];
    UMBEL_FOR(r, R) {
      queries[r] = q + r * stride;
      UMBEL_FOR(c, C) sums[r][c] = Pages::first_sum(queries[r] + query_floats);
    }
    const float* words = keys + first;
    const float* const end = words + steps * kPage;
    do {
      UMBEL_FOR(k, kStepsAtOnce) {
        Vec b[C];
        UMBEL_FOR(c, C) b[c] = Pages::loaded_key(load(words + k * kPage + c * kLanes));
        UMBEL_FOR(r, R) {
          const auto a = Pages::loaded_query(queries[r] + k * Pages::kFloatsPerStep);
          UMBEL_FOR(c, C) sums[r][c] = Pages::add_key(a, b[c], sums[r][c]);
        }
      }
      UMBEL_FOR(r, R) keep_in_register(queries[r] += kStepsAtOnce * Pages::kFloatsPerStep);
      keep_in_register(words += kStepsAtOnce * kPage);
    } while (words != end);
    UMBEL_FOR(r, R)
      UMBEL_FOR(c, C) {
        const int key = first + c * kLanes;
        store(scores + r * kPage + key, Pages::score(sums[r][c], queries[r], notes + key));
      }
  }
}

// The keys of one head of a page, ready for many tiles of queries.
template <class Pages>
struct PageKeys {
  const float* head;
  Index steps;

  template <int R>
  UMBEL_INLINE void score(const float* q, float* scores) const {
    score_rounded_page<Pages, R>(q, head, steps, scores);
  }
};

#ifdef UMBEL_WIDEN_BYTES
// The same in the way of int8_avx2.h.
template <>
struct PageKeys<Int8Pages> {
  static constexpr int kMaxSteps = kMaxRoundedHead / 4;

  const float* notes;
  Index steps;
  Vec first_sums[kPageStrips];
  WideWords words[kPageStrips * kMaxSteps];  // [strip][step]

  PageKeys(const float* head, Index steps) : notes(head + 2 * steps * kPage), steps(steps) {
    for (int strip = 0; strip < kPageStrips; ++strip)
      first_sums[strip] = widen_strip(head + strip * kLanes, kPage, steps, splat(0.0f), words + strip * steps);
  }

  template <int R>
  UMBEL_NOINLINE void score(const float* q, float* scores) const {
    const Index stride = steps + Int8Pages::kQueryNotes;
    WideRows<R, kMaxSteps> queries;
    UMBEL_KEEP_ROLLED
    for (int r = 0; r < R; ++r) queries.set(r, q + r * stride, steps, q + r * stride + steps + 1);
    Prefetcher nothing{uintptr_t(notes), 0};
    UMBEL_KEEP_ROLLED
    for (int strip = 0; strip < kPageStrips; ++strip) {
      const int key = strip * kLanes;
      Vec sums[R];
      queries.multiply(words + strip * steps, steps, first_sums[strip], sums, nothing);
      UMBEL_FOR(r, R) store(scores + r * kPage + key, Int8Pages::score(sums[r], q + r * stride + steps, notes + key));
    }
  }
};
#endif

// Adds C strips of the page's values to R queries' outputs, each times the query's factor.
template <class Pages, int R, int C>
UMBEL_NOINLINE void mix_rounded_values(const float* weights, const float* factors, const float* values, float* out,
                                       Index out_stride) {
  constexpr int kSteps = Pages::kValueSteps;
  Tile<R, C> tile;
  UMBEL_KEEP_ROLLED
  for (int done = 0; done < kSteps; done += kStepsAtOnce) {
    UMBEL_FOR(k, kStepsAtOnce) {
      Vec b[C];
      UMBEL_FOR(c, C) b[c] = load(values + (c * kSteps + k) * kLanes);
      UMBEL_FOR(r, R) {
        const auto a = Pages::loaded_weight(weights + r * kWeightFloats<Pages> + k);
        UMBEL_FOR(c, C) tile.sums[r][c] = Pages::add_value(a, b[c], tile.sums[r][c]);
      }
    }
    keep_in_register(weights += kStepsAtOnce);
    keep_in_register(values += kStepsAtOnce * kLanes);
  }
  UMBEL_FOR(r, R)
    UMBEL_FOR(c, C) {
      float* const at = out + r * out_stride + c * kLanes;
      store(at, fma(Pages::as_floats(tile.sums[r][c]), splat(factors[r]), load(at)));
    }
}

// Up to kSquad consecutive queries, and their share of a partial result.
struct Squad {
  Index count;
  float* out;
  Softmax* softmax;
  float* tops;  // a copy of each softmax's top, side by side
};

// Turns a squad's scores for a page into rounded weights, and adds them to each query's softmax. It writes the factor
// by which each query's weights are relative to its softmax's top.
template <class Pages>
UMBEL_NOINLINE void weigh_rounded(const Squad& squad, Index padded_dim, const float* scores, const float* notes,
                                  float* weights, float* factors) {
  Vec highest[kSquad];
  UMBEL_FOR(i, kSquad) highest[i] = i < squad.count ? highest_scores(scores + i * kPage) : splat(0.0f);
  const Vec exact_tops = max_of_each(highest);
  // The margin covers the rounding of the offsets, so that no weight passes kTopWeight however large the scores are.
  const Vec offsets = splat(kRoughOffset) - fma(magnitude(exact_tops), splat(0x1p-22f), exact_tops);
  const Vec page_tops = splat(kRoughOffset) - offsets;
  alignas(64) float offset_of[kSquad];
  store(offset_of, offsets);

  auto above_tops = [&]() UMBEL_INLINE_LAMBDA {
    return if_less(lane_numbers(), splat(squad.count), page_tops - load(squad.tops), splat(0.0f));
  };
  if (any_above(above_tops(), kSlack)) [[unlikely]] {
    for (Index i = 0; i < squad.count; ++i) {
      const float top = kRoughOffset - offset_of[i];
      if (!(top - squad.tops[i] > kSlack)) continue;
      raise_top(top, squad.softmax[i], squad.out + i * padded_dim, padded_dim);
      squad.tops[i] = top;
    }
  }
  Vec powers[] = {above_tops()};
  bounded_exp2(powers);
  store(factors, powers[0]);

  Softmax* const softmax = squad.softmax;
  for (Index i = 0, count = squad.count; i < count; ++i) {
    Vec exact[kPageStrips];
    UMBEL_FOR(c, kPageStrips)
      exact[c] = rough_exp2(load(scores + i * kPage + c * kLanes) + splat(offset_of[i]), Pages::kTopWeight);
    store(softmax[i].sums, fma(Pages::total_weight(exact, notes), splat(factors[i]), load(softmax[i].sums)));
    Pages::round_weights(exact, weights + i * kWeightFloats<Pages>);
  }
}

// Fetches a page into the L2 cache, a few lines at a time.
struct PagePrefetcher {
  const float *next, *end;
  Index words_at_once;

  UMBEL_INLINE void step() {
    for (const float* last = smaller(end, next + words_at_once); next < last; next += kLanes)
      __builtin_prefetch(next, 0, 2);
  }
};

// Computes a batch's partial result over one segment of each query's path.
template <class Pages>
void attend_rounded_segment(const AttentionJob& job, QueryBatch batch, Index segment, float* q, float* out) {
  const Index group = job.group;
  const Index padded = job.padded_dim;
  const Index stride = query_stride<Pages>(job);
  const Index count = batch.rows * group;
  const KeyRange* const ranges = job.ranges + batch.first_row;
  Softmax* const softmax = softmax_of(job, batch, out);
  alignas(64) float scores[kSquad * kPage];
  alignas(64) float weights[kSquad * kWeightFloats<Pages>];
  alignas(64) float factors[kSquad];

  clear_part(job, batch, segment, out);
  float* const tops = q + count * stride;  // with room for one vector more
  for (Index i = 0; i < count + kSquad; ++i) tops[i] = -kInfinity;

  for_each_run(job, batch, segment, [&](const PageRun run) {
    const PageKeys<Pages> keys{run.head, Pages::key_steps(padded)};
    const float* const values = run.head + Pages::values_at(padded);
    const float* const notes = values + Pages::values_at(padded);
    const Index end = run.end_row * group;
    const Index tiles = (end - run.first_row * group + kQueryRows - 1) / kQueryRows;
    const float* const wanted = run.next_head ? run.next_head : run.head;
    PagePrefetcher ahead{wanted, wanted + (run.next_head ? job.head_words : 0), job.head_words / (2 * tiles) + 1};

    for (Index first = run.first_row * group; first < end; first += kSquad) {
      const Squad squad{smaller<Index>(kSquad, end - first), out + first * padded, softmax + first, tops + first};
      for (Index i = 0; i < squad.count; i += kQueryRows) {
        ahead.step();
        with_rows<kQueryRows>(squad.count - i, [&](auto rows) {
          keys.template score<rows.value>(q + (first + i) * stride, scores + i * kPage);
        });
      }
      for (Index i = 0; i < squad.count && !run.whole; ++i) {
        const KeyRange& range = ranges[(first + i) / group];
        hide_keys(scores + i * kPage, range.oldest - run.first_depth, range.newest + 1 - run.first_depth);
      }
      weigh_rounded<Pages>(squad, padded, scores, notes, weights, factors);
      for (Index i = 0; i < squad.count; i += kQueryRows) {
        ahead.step();
        with_rows<kQueryRows>(squad.count - i, [&](auto rows) {
          constexpr int R = rows.value;
          constexpr int C = strips_for(R);
          auto mix = [&](auto kernel, Index d) {
            kernel(weights + i * kWeightFloats<Pages>, factors + i, values + d * Pages::kValueSteps,
                   squad.out + i * padded + d, padded);
          };
          Index d = 0;
          for (; d + C * kLanes <= padded; d += C * kLanes) mix(mix_rounded_values<Pages, R, C>, d);
          for (; d < padded; d += kLanes) mix(mix_rounded_values<Pages, R, 1>, d);
        });
      }
    }
  });
}

// Divides each query's output by its softmax's sum, and writes it to the job's rows.
template <class Pages>
void scatter_rounded_outputs(const AttentionJob& job, QueryBatch batch, float* total) {
  const Softmax* const softmax = softmax_of(job, batch, total);
  for_each_query(job, batch, job.out, [&](Index i, float* to) {
    Pages::write_output(total + i * job.padded_dim, job.head_dim, 1.0f / sum_of_lanes(load(softmax[i].sums)), to);
  });
}

template <class Pages>
constexpr RoundedAttention rounded_attention() {
  return {
      .steps = {gather_rounded_queries<Pages>, attend_rounded_segment<Pages>, scatter_rounded_outputs<Pages>},
      .write_tokens = Pages::write_tokens,
      .read_token = Pages::read_token,
  };
}

}  // namespace
}  // namespace umbel
