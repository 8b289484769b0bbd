#include "matrix.h"

#include <cstring>
#include <optional>

namespace umbel {

template <class Visit>
void Matrix::for_each_block(Index output, Visit visit) const {
  const Index block_steps = packed_.paired ? kBlock / 2 : kBlock;
  const Index panel = output / kPanel, strip = output % kPanel / kLanes, lane = output % kLanes;
  for (Index first = 0; first < packed_.steps; first += block_steps) {
    const Index steps = std::min(block_steps, packed_.steps - first);
    visit(first, steps, (panel * packed_.steps + first) * kPanel + strip * steps * kLanes + lane);
  }
}

Matrix::Matrix(Cpu& cpu, const void* weights, Index outputs, Index inputs, bool paired, std::span<const float> bias)
    : packed_{nullptr, nullptr, inputs, outputs, paired ? divide_up(inputs, 2) : inputs, paired} {
  require(outputs > 0 && inputs > 0, "a matrix needs at least one row and one column");
  require(bias.empty() || Index(bias.size()) == outputs, "the bias must have one number per output");
  if (!bias.empty()) {
    bias_.assign(bias.begin(), bias.end());
    bias_.resize(round_up(outputs, kPanel));
    packed_.bias = bias_.data();
  }
  storage_ = cpu.arena.allocate(bytes());
  uint32_t* const words = static_cast<uint32_t*>(storage_.get());
  packed_.words = words;

  const Index row_bytes = inputs * (paired ? 2 : 4);
  cpu.workers.run(divide_up(outputs, kPanel), packed_.steps, [&](Index panel, float* row) {
    for (Index output = panel * kPanel; output < std::min(outputs, (panel + 1) * kPanel); ++output) {
      row[packed_.steps - 1] = 0;  // pads an odd count of bf16 weights
      std::memcpy(row, static_cast<const char*>(weights) + output * row_bytes, row_bytes);
      for_each_block(output, [&](Index first, Index steps, Index offset) {
        for (Index step = 0; step < steps; ++step) std::memcpy(words + offset + step * kLanes, row + first + step, 4);
      });
    }
  });
}

void Matrix::unpack(Index output, float* to) const {
  auto put = [&](Index input, uint32_t bits) {
    if (input < packed_.inputs) std::memcpy(to + input, &bits, 4);
  };
  for_each_block(output, [&](Index first, Index steps, Index offset) {
    for (Index step = 0; step < steps; ++step) {
      const uint32_t word = packed_.words[offset + step * kLanes];
      if (packed_.paired) {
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
  const Index for_cache = divide_up(rows, std::clamp(kRowBytes / row_bytes, kFewestRows, kMostRows));
  const Index for_threads = std::min(divide_up(kTasksPerThread * threads, panels), rows / (4 * kTileRows));
  return round_up(divide_up(rows, std::max(for_cache, threads > 1 ? for_threads : 1)), kTileRows);
}

}  // namespace

void multiply(Cpu& cpu, Product job, bool bf16) {
  const Packed& weight = *job.weight;
  require(job.x.width == weight.inputs, "the rows' width must equal the matrix's inputs");
  require(!job.up || (job.up->inputs == weight.inputs && job.up->outputs == weight.outputs),
          "the gate and up matrices must have one shape");
  require(!job.residual.data || (job.residual.count == job.x.count && job.residual.width == weight.outputs),
          "the residual must have the product's shape");
  require(!bf16 || (weight.paired && (!job.up || job.up->paired)), "a bf16 product needs bf16 weights");
  const Index rows = job.x.count;
  if (rows == 0) return;

  std::optional<Buffer> rounded;
  if (bf16) {
    const Rows x = job.x;
    job.x_paired = cpu.kernels.round_pairs != nullptr;
    job.x.stride = job.x_paired ? weight.steps : weight.inputs;
    job.x.data = rounded.emplace(rows * job.x.stride).data();
    const auto round = job.x_paired ? cpu.kernels.round_pairs : cpu.kernels.round_bf16;
    cpu.for_each_row(rows, x.width, [&](Index row) { round(row_of(x, row), x.width, row_of(job.x, row)); });
  }

  const Index threads = cpu.workers.count(), panels = divide_up(weight.outputs, kPanel);
  const Index batch = rows_per_task(rows, 4 * (job.x_paired ? weight.steps : weight.inputs), panels, threads);
  cpu.workers.run(divide_up(rows, batch) * panels, (kBlock + 2 * batch) * kPanel, [&](Index task, float* scratch) {
    const Index first = task / panels * batch;
    // Threads take tasks in turn, so this thread's next one is probably `threads` further on.
    cpu.kernels.product(job, first, std::min(batch, rows - first), task % panels, (task + threads) % panels, scratch);
  });
}

}  // namespace umbel
