// One kernel set and the threads that run it.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "memory.h"
#include "sets.h"
#include "workers.h"

namespace umbel {

enum class Precision { kFp32, kBf16, kInt8 };

// Shapes are checked where Python calls in; the kernels trust them.
inline void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

inline float* row_of(const Rows& rows, Index row) { return rows.data + row * rows.stride; }

struct Cpu : Set {
  Cpu(const std::string& instruction_set, int threads);

  template <class Body>
  void for_each_row(Index rows, Index width, Body body) {
    constexpr Index kFloatsPerTask = 1 << 14;
    const Index batch = std::max<Index>(1, kFloatsPerTask / std::max<Index>(1, width));
    workers.run(divide_up(rows, batch), 0, [&](Index task, float*) {
      for (Index row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) body(row);
    });
  }

  // Operations per second of multiply-adds in registers, on all threads.
  double peak(Index rounds, Precision precision);
  // Bytes per second that all threads read from a block of that size.
  double bandwidth(Index bytes);

  // Of the rows in a product.
  Form form_at(Precision precision) const {
    return precision == Precision::kInt8 ? Form::kBytes : precision == Precision::kBf16 ? products.bf16_form : Form::kFloats;
  }

  Workers workers;
  Arena arena;
};

}  // namespace umbel
