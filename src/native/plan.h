// The shape of one pass, as the mixers see it.
#pragma once

#include <vector>

#include "cpu.h"

namespace umbel {

struct Plan {
  struct Node {
    Index first_row, length, depth;
    Index parent;  // an earlier node, or -1
    Index origin;  // if parent is -1: which of the pass's incoming states it continues
    bool keep;     // its state outlives the pass
    bool has_children = false;
  };

  // `links[i]` is node i's parent, or ~origin.
  Plan(const std::vector<Index>& lengths, const std::vector<Index>& links, const std::vector<Index>& depths,
       const std::vector<bool>& keep) {
    const size_t count = lengths.size();
    require(links.size() == count && depths.size() == count && keep.size() == count, "a plan's lists must be equally long");
    for (size_t i = 0; i < count; ++i) {
      const Index link = links[i];
      require(lengths[i] > 0 && lengths[i] <= INT32_MAX && depths[i] >= 0 && depths[i] <= INT32_MAX,
              "a node needs at least one row and a depth of 0 or more");
      require(link < Index(i), "a parent must come before its children");
      if (link >= 0) {
        require(depths[i] == nodes[link].depth + nodes[link].length, "a node must start where its parent ends");
        nodes[link].has_children = true;
      } else {
        origins = std::max(origins, ~link + 1);
      }
      nodes.push_back({rows, lengths[i], depths[i], link >= 0 ? link : -1, link >= 0 ? -1 : ~link, keep[i]});
      rows += lengths[i];
    }
  }

  std::vector<Node> nodes;
  Index rows = 0, origins = 0;
};

}  // namespace umbel
