// A weight matrix packed for the product kernel, and the product's split into tasks.
#pragma once

#include <span>

#include "cpu.h"

namespace umbel {

class Matrix {
 public:
  // `weights` is [outputs, inputs] of floats or, as kPairs, of bf16 bits. They keep that form unless `to_bytes`.
  Matrix(Cpu& cpu, const void* weights, Index outputs, Index inputs, Form form, bool to_bytes, std::span<const float> bias);

  const Packed& packed() const { return packed_; }
  Index bytes() const { return round_up(packed_.outputs, kPanel) * packed_.steps * 4; }

  // Copies out the weights of one output, which is how a tied matrix serves as the embedding table.
  void unpack(Index output, float* to) const;

 private:
  // Calls visit(first step, steps, offset of the first word, offset of a new block's scale or -1) along one output.
  template <class Visit>
  void for_each_run(Index output, Visit visit) const;

  Packed packed_;
  std::shared_ptr<void> storage_;
  std::vector<float> bias_;
};

// Runs jobs that share their x, which is first rounded to `precision`.
void multiply(Cpu& cpu, std::vector<Product> jobs, Precision precision);

}  // namespace umbel
