#include "recurrent.h"

#include <cstring>

namespace umbel {
namespace {

constexpr Index kMostTaps = 64;

void check_origins(const Plan& plan, const Origins& origins, Index count, Index width) {
  require(Index(origins.size()) >= plan.origins, "the plan needs more incoming states");
  for (const Plan::Node& node : plan.nodes) {
    if (node.parent >= 0) continue;
    const Recurrent* state = origins[node.origin];
    require(state ? state->count == count && state->width == width && state->depth == node.depth : node.depth == 0,
            "an incoming state does not fit its node");
  }
}

void check_rows(const Plan& plan, std::initializer_list<Rows> all) {
  for (const Rows& rows : all) require(rows.count == plan.rows && rows.width > 0, "each input needs one row per planned token");
}

// Where a node's state lives during the pass: in a kept state, or in a slot of its thread's scratch.
struct Home {
  Index kept = -1, slot = -1;
};

struct Tree {
  std::vector<Index> nodes, free_slots;
  Index rows = 0, slots = 0;
};

// A last child takes over its parent's slot, and a leaf frees its own, so slots follow the tree's depth.
std::vector<Tree> settle(const Plan& plan, std::vector<Home>& homes) {
  std::vector<Index> last_child(plan.nodes.size(), -1), tree_of;
  for (size_t i = 0; i < plan.nodes.size(); ++i)
    if (plan.nodes[i].parent >= 0) last_child[plan.nodes[i].parent] = i;
  std::vector<Tree> trees;
  for (Index i = 0, kept = 0; i < Index(plan.nodes.size()); ++i) {
    const Plan::Node& node = plan.nodes[i];
    tree_of.push_back(node.parent >= 0 ? tree_of[node.parent] : Index(trees.size()));
    Tree& tree = node.parent >= 0 ? trees[tree_of[i]] : trees.emplace_back();
    tree.nodes.push_back(i);
    tree.rows += node.length;
    if (node.parent >= 0 && last_child[node.parent] == i && homes[node.parent].slot >= 0)
      tree.free_slots.push_back(homes[node.parent].slot);
    Home& home = homes.emplace_back();
    if (node.keep) {
      home.kept = kept++;
      continue;
    }
    if (tree.free_slots.empty()) tree.free_slots.push_back(tree.slots++);
    home.slot = tree.free_slots.back();
    if (node.has_children) tree.free_slots.pop_back();
  }
  std::stable_sort(trees.begin(), trees.end(), [](const Tree& a, const Tree& b) { return a.rows > b.rows; });
  return trees;
}

// One task per tree and head. Each node copies its parent's state, then `advance` changes the copy.
template <class Advance>
std::vector<Recurrent> walk(Cpu& cpu, const Plan& plan, const Origins& origins, Index heads, Index width, Advance advance) {
  check_origins(plan, origins, heads, width);
  std::vector<Recurrent> kept;
  for (const Plan::Node& node : plan.nodes)
    if (node.keep) kept.emplace_back(heads, width, node.depth + node.length);
  std::vector<Home> homes;
  const std::vector<Tree> trees = settle(plan, homes);
  Index slots = 0;
  for (const Tree& tree : trees) slots = std::max(slots, tree.slots);

  cpu.workers.run(trees.size() * heads, slots * width, [&](Index task, float* scratch) {
    const Index head = task % heads;
    auto state_of = [&](Index i) { return homes[i].kept >= 0 ? kept[homes[i].kept].row(head) : scratch + homes[i].slot * width; };
    for (Index i : trees[task / heads].nodes) {
      const Plan::Node& node = plan.nodes[i];
      const float* before = node.parent >= 0 ? state_of(node.parent) : node.depth ? origins[node.origin]->row(head) : nullptr;
      float* const state = state_of(i);
      if (!before) std::fill_n(state, width, 0.0f);
      else if (before != state) std::copy_n(before, width, state);
      advance(head, node.first_row, node.length, state);
    }
  });
  return kept;
}

// How many heads share each `dim` columns of q and k.
Index group_of(Rows q, Rows k, Index dim, Index heads) {
  require(dim > 0 && q.width == k.width && k.width % dim == 0 && heads % (k.width / dim) == 0,
          "q and k must hold the same whole number of heads, which must divide the heads");
  return heads / (k.width / dim);
}

}  // namespace

std::vector<Recurrent> convolve(Cpu& cpu, const Plan& plan, const Origins& origins, Rows x, Rows taps,
                                std::span<const float> bias, Activation activation, Rows out) {
  const Index width = x.width, window = taps.count - 1;
  check_rows(plan, {x});
  require(0 < window && window < kMostTaps && taps.width == width && taps.stride == width,
          "a convolution needs 2 to 64 contiguous taps, as wide as the rows");
  require(bias.empty() || Index(bias.size()) == width, "the bias must have one number per channel");
  check_origins(plan, origins, window, width);

  // For each node, the inputs before it on its path and then its own. Nothing is copied.
  const std::vector<float> zeros(width);
  std::vector<const float*> inputs;
  std::vector<Index> ends, first_input;  // of each node; of each row
  std::vector<Recurrent> kept;
  for (const Plan::Node& node : plan.nodes) {
    for (Index i = 0; i < window; ++i) {
      const float* before = node.parent >= 0 ? inputs[ends[node.parent] - window + i]
                            : node.depth     ? origins[node.origin]->row(i)
                                             : zeros.data();
      inputs.push_back(before);
    }
    for (Index row = 0; row < node.length; ++row) {
      first_input.push_back(inputs.size() - window);
      inputs.push_back(row_of(x, node.first_row + row));
    }
    ends.push_back(inputs.size());
    if (!node.keep) continue;
    const Recurrent& state = kept.emplace_back(window, width, node.depth + node.length);
    for (Index i = 0; i < window; ++i) std::copy_n(inputs[ends.back() - window + i], width, state.row(i));
  }
  cpu.for_each_row(plan.rows, width / 4, [&](Index row) {
    cpu.kernels.convolve(&inputs[first_input[row]], taps.data, bias.empty() ? nullptr : bias.data(), taps.count, width,
                         activation, row_of(out, row));
  });
  return kept;
}

std::vector<Recurrent> pool(Cpu& cpu, const Plan& plan, const Origins& origins, Rows x, std::span<const Index> counts, Rows out) {
  constexpr Index kColumns = 512;  // of one task; its state is their sums, then their largest values
  check_rows(plan, {x});
  require(Index(counts.size()) == plan.rows, "a pool needs one count per row");
  auto advance = [&](Index part, Index first_row, Index rows, float* sums) {
    const Index column = part * kColumns, width = std::min(kColumns, x.width - column);
    float* const tops = sums + kColumns;
    for (Index row = first_row; row < first_row + rows; ++row) {
      const float* const from = row_of(x, row) + column;
      float* const to = row_of(out, row) + column;
      const float share = 1.0f / float(std::max<Index>(1, counts[row]));
      for (Index i = 0; i < (counts[row] > 0 ? width : 0); ++i) sums[i] += from[i], tops[i] = std::max(tops[i], from[i]);
      for (Index i = 0; i < width; ++i) to[i] = sums[i] * share;
      std::copy_n(tops, width, to + x.width);
    }
  };
  return walk(cpu, plan, origins, divide_up(x.width, kColumns), 2 * kColumns, advance);
}

std::vector<Recurrent> scan(Cpu& cpu, const Plan& plan, const Origins& origins, Scan job) {
  const bool trapezoid = job.rule == Rule::kTrapezoid;
  const Rows carry = trapezoid ? job.carry : job.decay;
  check_rows(plan, {job.q, job.k, job.v, job.decay, job.strength, carry});
  const Index heads = job.decay.width;
  require(job.strength.width == heads && carry.width == heads && job.v.width % heads == 0,
          "the gates and v must hold the same number of heads");
  job.group = group_of(job.q, job.k, job.key_dim, heads);
  job.value_dim = job.v.width / heads;
  job.padded_dim = round_up(job.value_dim, kLanes);
  const Index width = job.key_dim * job.padded_dim + (trapezoid ? round_up(job.key_dim + job.value_dim, kLanes) : 0);
  return walk(cpu, plan, origins, heads, width, [&](auto... where) { cpu.kernels.scan(job, where...); });
}

std::vector<Recurrent> turn(Cpu& cpu, const Plan& plan, const Origins& origins, Turn job) {
  check_rows(plan, {job.q, job.k, job.step, job.speeds});
  require(2 * job.speeds.width <= job.dim, "there are more angles than pairs of channels");
  job.group = group_of(job.q, job.k, job.dim, job.step.width);
  return walk(cpu, plan, origins, job.step.width, round_up(job.speeds.width, kLanes),
              [&](auto... where) { cpu.kernels.turn(job, where...); });
}

}  // namespace umbel
