// One attention layer's state: the keys and values of a path, in pages aligned to depth.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "plan.h"

namespace umbel {

struct Page {
  explicit Page(Index floats) : buffer(floats) {}

  Buffer buffer;
  // Slots spoken for. The first path to grow past a partial page writes on in place, behind what
  // every other holder can see; the others copy it.
  std::atomic<Index> filled{0};
};

// A value: what a holder can see of it never changes.
struct KeyValues {
  Index kv_heads = 0, head_dim = 0, depth = 0;
  std::vector<std::shared_ptr<Page>> pages;

  Index padded_dim() const { return round_up(head_dim, kLanes); }
  Index head_floats() const { return 2 * padded_dim() * kPage; }

  // The state after the first `depth` tokens. It shares the pages.
  KeyValues cut(Index depth) const;
  // Writes one row per token: all heads' keys, then all heads' values.
  void unpack(float* to) const;
};

// Stores k and v, attends, and returns the states of the nodes that the plan keeps.
// `origins[i]` is null at the start of a path. Unless `causal`, a row also sees the rest of its node.
std::vector<KeyValues> attend(Cpu& cpu, const Plan& plan, const std::vector<const KeyValues*>& origins, Rows q, Rows k,
                              Rows v, Index head_dim, float scale, Index window, bool causal, Rows out);

}  // namespace umbel
