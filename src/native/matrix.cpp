#include "matrix.h"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

namespace umbel {
namespace {

Index blocks_of(Index inputs) { return divide_up(inputs, kBlock); }

// Without the scales of bytes.
Index words_of(Index inputs, Form form) {
  return form == Form::kBytes ? round_up(inputs, kSpread) / 4 : form == Form::kPairs ? divide_up(inputs, 2) : inputs;
}

// Of a rounded row. Whole cache lines, and an odd count of them, so that a tile's rows fall into different sets.
Index row_stride(Index inputs, Form form) {
  return (divide_up(words_of(inputs, form) + (form == Form::kBytes ? 2 * blocks_of(inputs) : 0), kLanes) | 1) * kLanes;
}

}  // namespace

template <class Visit>
void Matrix::for_each_run(Index output, Visit visit) const {
  const bool bytes = packed_.form == Form::kBytes;
  const Index all = words_of(packed_.inputs, packed_.form), run = words_of(bytes ? kSpread : kBlock, packed_.form);
  const Index column = output % kPanel;
  Index at = output / kPanel * packed_.steps * kPanel;
  for (Index first = 0; first < all; first += run) {
    const Index steps = std::min(run, all - first), scale = bytes && first % (kBlock / 4) == 0 ? at + column : -1;
    at += scale < 0 ? 0 : kPanel;
    visit(first, steps, at + column / kLanes * steps * kLanes + column % kLanes, scale);
    at += steps * kPanel;
  }
}

Matrix::Matrix(Cpu& cpu, const void* weights, Index outputs, Index inputs, Form form, bool to_bytes,
               std::span<const float> bias)
    : packed_{nullptr, nullptr, inputs, outputs, 0, to_bytes ? Form::kBytes : form} {
  require(outputs > 0 && inputs > 0, "a matrix needs at least one row and one column");
  require(bias.empty() || Index(bias.size()) == outputs, "the bias must have one number per output");
  if (!bias.empty()) {
    bias_.assign(bias.begin(), bias.end());
    bias_.resize(round_up(outputs, kPanel));
    packed_.bias = bias_.data();
  }
  const Index row_words = words_of(inputs, packed_.form), row_bytes = inputs * (form == Form::kPairs ? 2 : 4);
  packed_.steps = row_words + (to_bytes ? blocks_of(inputs) : 0);
  storage_ = cpu.arena.allocate(bytes());
  uint32_t* const words = static_cast<uint32_t*>(storage_.get());
  packed_.words = words;

  const Index stride = row_stride(inputs, packed_.form);
  cpu.workers.run(divide_up(outputs, kPanel), stride + inputs, [&](Index panel, float* row) {
    for (Index output = panel * kPanel; output < std::min(outputs, (panel + 1) * kPanel); ++output) {
      const char* const from = static_cast<const char*>(weights) + output * row_bytes;
      float* const wide = row + stride;
      row[row_words - 1] = 0;  // pads an odd count of bf16 weights
      if (to_bytes && form == Form::kPairs) {
        for (Index i = 0; i < inputs; ++i) wide[i] = std::bit_cast<float>(uint32_t(reinterpret_cast<const uint16_t*>(from)[i]) << 16);
      } else {
        std::memcpy(to_bytes ? wide : row, from, row_bytes);
      }
      if (to_bytes) cpu.products.round_bytes(wide, inputs, row);
      const uint32_t flip = to_bytes ? 0x80808080u : 0;
      const float* notes = row + row_words;
      for_each_run(output, [&](Index first, Index steps, Index offset, Index scale) {
        for (Index step = 0; step < steps; ++step) words[offset + step * kLanes] = std::bit_cast<uint32_t>(row[first + step]) ^ flip;
        if (scale >= 0) words[scale] = std::bit_cast<uint32_t>(*std::exchange(notes, notes + 2));
      });
    }
  });
}

void Matrix::unpack(Index output, float* to) const {
  auto put = [&](Index input, uint32_t bits) {
    if (input < packed_.inputs) std::memcpy(to + input, &bits, 4);
  };
  for_each_run(output, [&](Index first, Index steps, Index offset, Index) {
    for (Index step = 0; step < steps; ++step) {
      const uint32_t word = packed_.words[offset + step * kLanes];
      if (packed_.form == Form::kPairs) {
        put(2 * (first + step), word << 16);
        put(2 * (first + step) + 1, word & 0xffff0000u);
      } else {
        put(first + step, word);
      }
    }
  });
}

namespace {

// Few enough rows to stay in the L2 cache, and enough tasks to keep every thread busy.
Index rows_per_task(Index rows, Index row_bytes, Index panels, Index threads) {
  constexpr Index kRowBytes = 512 << 10, kFewestRows = 96, kMostRows = 258, kTasksPerThread = 8;
  Index for_cache = divide_up(rows, std::clamp(kRowBytes / row_bytes, kFewestRows, kMostRows));
  if (rows >= threads * kFewestRows) for_cache = round_up(for_cache, threads);  // each thread keeps to its own rows
  const Index for_threads = std::min(divide_up(kTasksPerThread * threads, panels), rows / (4 * kTileRows));
  return round_up(divide_up(rows, std::max(for_cache, threads > 1 ? for_threads : 1)), kTileRows);
}

void check(const Product& job, Precision precision) {
  const Packed& weight = *job.weight;
  require(job.x.width == weight.inputs, "the rows' width must equal the matrix's inputs");
  require(!job.up || (job.up->inputs == weight.inputs && job.up->outputs == weight.outputs),
          "the gate and up matrices must have one shape");
  require(!job.residual.data || (job.residual.count == job.x.count && job.residual.width == weight.outputs),
          "the residual must have the product's shape");
  for (const Packed* own : {&weight, job.up ? job.up : &weight}) {
    require(precision != Precision::kBf16 || own->form == Form::kPairs, "a bf16 product needs bf16 weights");
    require((precision == Precision::kInt8) == (own->form == Form::kBytes), "int8 products and int8 weights go together");
  }
}

}  // namespace

void multiply(Cpu& cpu, std::vector<Product> jobs, Precision precision) {
  require(!jobs.empty(), "a product needs a matrix");
  for (const Product& job : jobs) check(job, precision);
  const Rows given = jobs[0].x;
  const Index rows = given.count;
  if (rows == 0) return;

  const Form form = cpu.form_at(precision);
  Rows x = given;
  std::optional<Buffer> rounded;
  if (precision != Precision::kFp32) {
    x.stride = row_stride(x.width, form);
    x.data = rounded.emplace((rows + kMostTileRows) * x.stride).data();
    const auto round = form == Form::kBytes ? cpu.products.round_bytes : cpu.products.round_bf16;
    cpu.for_each_row(rows, x.width, [&](Index row) { round(row_of(given, row), x.width, row_of(x, row)); });
  }

  Index panels = 0;
  for (Product& job : jobs) job.x = x, job.form = form, panels += divide_up(job.out.width, kPanel);
  const Index threads = cpu.workers.count(), batch = rows_per_task(rows, 4 * words_of(x.width, form), panels, threads);
  cpu.workers.run(divide_up(rows, batch) * panels, (kBlock + 2 * batch) * kPanel, [&](Index task, float* scratch) {
    const Index first = task / panels * batch;
    Index panel = task % panels, own;
    const Product* job = jobs.data();
    while (panel >= (own = divide_up(job->out.width, kPanel))) panel -= own, ++job;
    cpu.products.product(*job, first, std::min(batch, rows - first), panel, (panel + 1) % own, scratch);
  });
}

}  // namespace umbel
