// A weight matrix packed for the product kernel, and the product's split into tasks.
#pragma once

#include <span>

#include "cpu.h"

namespace umbel {

class Matrix {
 public:
  // `weights` is [outputs, inputs], of bf16 bits if `paired` and of floats otherwise.
  Matrix(Cpu& cpu, const void* weights, Index outputs, Index inputs, bool paired, std::span<const float> bias);

  const Packed& packed() const { return packed_; }
  Index bytes() const { return round_up(packed_.outputs, kPanel) * packed_.steps * 4; }

  // Copies out the weights of one output, which is how a tied matrix serves as the embedding table.
  void unpack(Index output, float* to) const;

 private:
  // Calls visit(first step, steps, offset of the first word) for each block of one output.
  template <class Visit>
  void for_each_block(Index output, Visit visit) const;

  Packed packed_;
  std::shared_ptr<void> storage_;
  std::vector<float> bias_;
};

// Runs `job`. With `bf16`, x is first rounded to bf16.
void multiply(Cpu& cpu, Product job, bool bf16);

}  // namespace umbel
