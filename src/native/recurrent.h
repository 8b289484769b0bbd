// Mixers whose state has a fixed size: convolution windows, recurrent matrices and angles.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "plan.h"

namespace umbel {

// A value, written once by the node that ends at `depth`: `count` heads or rows of `width` floats.
struct Recurrent {
  Recurrent(Index count, Index width, Index depth)
      : count(count), width(width), depth(depth), buffer(std::make_shared<Buffer>(count * width)) {}

  float* row(Index index) const { return buffer->data() + index * width; }

  Index count, width, depth;
  std::shared_ptr<Buffer> buffer;
};

// Null at the start of a path.
using Origins = std::vector<const Recurrent*>;

// Each returns the states of the nodes that the plan keeps. No other node's state is allocated.
std::vector<Recurrent> convolve(Cpu& cpu, const Plan& plan, const Origins& origins, Rows x, Rows taps,
                                std::span<const float> bias, Activation activation, Rows out);
// `out` holds the means, then the largest values.
std::vector<Recurrent> pool(Cpu& cpu, const Plan& plan, const Origins& origins, Rows x, std::span<const Index> counts, Rows out);
// These two fill in the job's derived sizes.
std::vector<Recurrent> scan(Cpu& cpu, const Plan& plan, const Origins& origins, Scan job);
std::vector<Recurrent> turn(Cpu& cpu, const Plan& plan, const Origins& origins, Turn job);

}  // namespace umbel
