// Matrix products. Compiled once for each instruction set, with UMBEL_SET naming it.
#include "amx.h"
#include "bytes.h"
#include "floats.h"
#include "functions.h"

namespace umbel {
namespace {

template <class Activate>
UMBEL_INLINE void finish_with(const Product& job, Index first_row, Index rows, Index first_column, const float* total,
                              const float* up_total, Activate activate) {
  const Index columns = smaller<Index>(kPanel, job.out.width - first_column);
  const float* const bias = job.weight->bias;
  const float* const up_bias = job.up ? job.up->bias : nullptr;
  const bool gated = job.up;
  const Rows residual = job.residual, out = job.out;
  for (Index row = 0; row < rows; ++row) {
    for (Index c = 0; c < columns; c += kLanes) {
      const Index column = first_column + c;
      Vec y = load(total + row * kPanel + c);
      if (bias) y = y + load(bias + column);
      y = activate(y);
      if (gated) {
        const Vec up = load(up_total + row * kPanel + c);
        y = y * (up_bias ? up + load(up_bias + column) : up);
      }
      if (residual.data) y = load(residual.data + (first_row + row) * residual.stride + column, columns - c) + y;
      store(out.data + (first_row + row) * out.stride + column, y, columns - c);
    }
  }
}

// The bias, the activation, the gate and the residual.
void finish(const Product& job, Index first_row, Index rows, Index panel, const float* total, const float* up_total) {
  auto with = [&](auto activate) { finish_with(job, first_row, rows, panel * kPanel, total, up_total, activate); };
  const Activation activation = job.activation;
  if (activation == Activation::kNone) with([](Vec y) { return y; });
  else if (activation == Activation::kSilu) with([](Vec y) { return activate(y, Activation::kSilu); });
  else with([=](Vec y) { return activate(y, activation); });
}

void product_of_bytes(const Product& job, Index first_row, Index rows, Index panel, Index next_panel, float* total) {
  float* const up_total = total + kByteRows * kPanel;
  Prefetcher ahead = byte_prefetcher(*job.weight, rows, next_panel);
  Prefetcher up_ahead = job.up ? byte_prefetcher(*job.up, rows, next_panel) : ahead;
  for (Index row = first_row; row < first_row + rows; row += kByteRows) {
    with_rows<kByteRows>(first_row + rows - row, [&](auto count) {
      constexpr int R = count.value;
      auto multiply = [&](const Packed& weight, Prefetcher& prefetcher, float* to) {
        for (int i = 0; i < R * kPanel; i += kLanes) store(to + i, splat(0.0f));
        tile_of_bytes<R>(job, weight, row, panel, prefetcher, to);
      };
      multiply(*job.weight, ahead, total);
      if (job.up) multiply(*job.up, up_ahead, up_total);
      finish(job, row, R, panel, total, up_total);
    });
  }
}

void product(const Product& job, Index first_row, Index rows, Index panel, Index next_panel, float* scratch) {
  float* const total = scratch + kBlock * kPanel;
  float* const up_total = total + rows * kPanel;
#ifdef UMBEL_AMX
  if (fits_amx(job)) {
    panel_on_amx(job, *job.weight, first_row, rows, panel, scratch, total);
    if (job.up) panel_on_amx(job, *job.up, first_row, rows, panel, scratch, up_total);
    return finish(job, first_row, rows, panel, total, up_total);
  }
#endif
  if (job.form == Form::kBytes) return product_of_bytes(job, first_row, rows, panel, next_panel, scratch);
  const float* const after = panel_of(*job.weight, next_panel);
  panel_of_floats(job, *job.weight, first_row, rows, panel, job.up ? panel_of(*job.up, panel) : after, scratch, total);
  if (job.up) panel_of_floats(job, *job.up, first_row, rows, panel, after, scratch, up_total);
  finish(job, first_row, rows, panel, total, up_total);
}

// Twelve independent chains, or twice that with 32 registers, keep every multiply-add port busy.
template <class Add>
double run_chains(Index rounds, Add add) {
  constexpr int R = kTileRows, C = strips_for(R);
  static volatile float source = 1.0f;
  Tile<R, C> tile;
  UMBEL_ROWS UMBEL_STRIPS tile.sums[r][c] = splat(source) + lane_numbers();
  const Vec a = splat(source), b = splat(source * 0x1p-20f);
  for (Index i = 0; i < rounds; ++i) UMBEL_ROWS UMBEL_STRIPS tile.sums[r][c] = add(a, b, tile.sums[r][c]);
  Vec all = splat(0.0f);
  UMBEL_ROWS UMBEL_STRIPS all = all + tile.sums[r][c];
  [[maybe_unused]] volatile float sink = sum_of_lanes(all);
  return 2.0 * rounds * R * C * kLanes;
}

double peak(Index rounds, Form form) {
#ifdef UMBEL_AMX
  if (form != Form::kFloats) return amx_peak(rounds, form);
#endif
  if (form == Form::kPairs) return 2 * run_chains(rounds, [](auto... all) { return add_pair_products(all...); });
  if (form == Form::kFloats) return run_chains(rounds, [](auto... all) { return fma(all...); });
  // Where the product takes several instructions, a constant operand would let the compiler do it once.
  return 4 * run_chains(rounds, [](Vec a, Vec b, Vec sum) { return add_byte_products(a, kHasByteProducts ? b : sum, sum); });
}

}  // namespace

namespace products {

extern const Products UMBEL_SET = {
    .product = product,
    .bf16_form = kHasPairProducts ? Form::kPairs : Form::kFloats,
    .round_bf16 = kHasPairProducts ? round_pairs : round_floats,
    .round_bytes = round_bytes,
    .peak = peak,
};

}  // namespace products
}  // namespace umbel
