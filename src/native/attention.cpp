#include "attention.h"

namespace umbel {
namespace {

constexpr Index kMostQueries = 144;  // enough to share each page among many tiles
constexpr Index kTasksPerThread = 4;

struct Segments {
  Index first = INT64_MAX, end = 0;

  Segments(const Attention& job, Index first_row, Index rows) {
    for (const Query* query = job.queries + first_row; query != job.queries + first_row + rows; ++query)
      first = std::min(first, query->oldest / kSegment), end = std::max(end, query->newest / kSegment + 1);
  }
};

Index part_floats(const Attention& job, Index rows) { return rows * job.group * (job.padded_dim + 2 * kLanes); }

// Each task takes some rows through all their segments.
void by_rows(Cpu& cpu, const Attention& job, Index kv_heads) {
  const Index rows = job.q.count, for_threads = divide_up(rows, divide_up(kTasksPerThread * cpu.workers.count(), kv_heads));
  const Index size = std::max<Index>(1, std::min(kMostQueries / job.group, round_up(for_threads, 2)));
  const Index floats = part_floats(job, size);
  cpu.workers.run(divide_up(rows, size) * kv_heads, 3 * floats, [&](Index task, float* q) {
    const Index first = task / kv_heads * size;
    const Batch batch{first, std::min(size, rows - first), task % kv_heads};
    const Segments segments(job, first, batch.rows);
    float *const total = q + floats, *const part = total + floats;
    cpu.kernels.gather_queries(job, batch, q);
    cpu.kernels.attend_segment(job, batch, segments.first, q, total);
    for (Index segment = segments.first + 1; segment < segments.end; ++segment) {
      cpu.kernels.attend_segment(job, batch, segment, q, part);
      cpu.kernels.merge_segment(job, batch, part, total);
    }
    cpu.kernels.scatter_outputs(job, batch, total);
  });
}

// Each task takes all rows through one segment. The steps and their order are the same, and so are the bits.
void by_segments(Cpu& cpu, const Attention& job, Index kv_heads, Segments segments) {
  const Index rows = job.q.count, floats = part_floats(job, rows), count = segments.end - segments.first;
  const Buffer parts(kv_heads * count * floats);
  cpu.workers.run(kv_heads * count, floats, [&](Index task, float* q) {
    const Batch batch{0, rows, task / count};
    cpu.kernels.gather_queries(job, batch, q);
    cpu.kernels.attend_segment(job, batch, segments.first + task % count, q, parts.data() + task * floats);
  });
  cpu.for_each_row(kv_heads, count * floats, [&](Index head) {
    float* const total = parts.data() + head * count * floats;
    for (Index part = 1; part < count; ++part) cpu.kernels.merge_segment(job, {0, rows, head}, total + part * floats, total);
    cpu.kernels.scatter_outputs(job, {0, rows, head}, total);
  });
}

}  // namespace

void run_attention(Cpu& cpu, const Attention& job, Index kv_heads) {
  const Segments segments(job, 0, job.q.count);
  const bool few_rows = job.q.count * job.group <= 2 * kTileRows;
  if (few_rows && segments.end - segments.first > 1) by_segments(cpu, job, kv_heads, segments);
  else by_rows(cpu, job, kv_heads);
}

}  // namespace umbel
