#include "key_values.h"

#include <cstring>

#include "attention.h"

namespace umbel {
namespace {

Index key_offset(Index, Index slot, Index channel) {
  return (channel / kLanes * kPage + slot / kLanes * kLanes + channel % kLanes) * kLanes + slot % kLanes;
}
Index value_offset(Index head_dim, Index slot, Index channel) {
  return round_up(head_dim, kLanes) * kPage + (channel / kLanes * kPage + slot) * kLanes + channel % kLanes;
}

// How to fill one page: copy the first slots of an older page, then add rows of this pass.
// A recipe never reads a page that the same pass writes, so recipes run in any order.
struct Recipe {
  struct Run {
    Index slot, row, count;
  };
  Page* page;
  const Page* source;
  Index inherited;
  std::vector<Run> runs;
};

void fill(const Recipe& recipe, const KeyValues& shape, Index head, Rows k, Rows v) {
  const Index dim = shape.head_dim;
  float* const to = recipe.page->buffer.data() + head * shape.head_floats();
  if (recipe.source && recipe.source != recipe.page) {
    const float* from = recipe.source->buffer.data() + head * shape.head_floats();
    for (Index channel = 0; channel < dim; channel += kLanes) {
      const Index keys = key_offset(dim, 0, channel), values = value_offset(dim, 0, channel);
      std::memcpy(to + keys, from + keys, round_up(recipe.inherited, kLanes) * kLanes * sizeof(float));
      std::memcpy(to + values, from + values, recipe.inherited * kLanes * sizeof(float));
    }
  }
  for (const Recipe::Run& run : recipe.runs) {
    for (Index channel = 0; channel < dim; channel += kLanes) {
      const Index lanes = std::min<Index>(kLanes, dim - channel);
      for (Index i = 0; i < run.count; ++i) {
        const float* key = row_of(k, run.row + i) + head * dim + channel;
        const float* value = row_of(v, run.row + i) + head * dim + channel;
        float* const key_column = to + key_offset(dim, run.slot + i, channel);
        float* const value_row = to + value_offset(dim, run.slot + i, channel);
        if (lanes == kLanes) {
          for (int lane = 0; lane < kLanes; ++lane) key_column[lane * kLanes] = key[lane];
          std::memcpy(value_row, value, kLanes * sizeof(float));
        } else {
          for (int lane = 0; lane < lanes; ++lane) key_column[lane * kLanes] = key[lane];
          std::fill(std::copy_n(value, lanes, value_row), value_row + kLanes, 0.0f);
        }
      }
    }
  }
}

// Gives each node its pages, and returns what must be written to them.
std::vector<Recipe> lay_out(const Plan& plan, const std::vector<const KeyValues*>& origins, const KeyValues& empty,
                            std::vector<KeyValues>& states) {
  std::vector<Recipe> recipes;
  std::vector<Index> last_recipe;  // of each node
  for (const Plan::Node& node : plan.nodes) {
    const KeyValues* before = node.parent >= 0 ? &states[node.parent] : origins[node.origin];
    KeyValues state = before ? *before : empty;
    require(state.depth == node.depth && state.kv_heads == empty.kv_heads && state.head_dim == empty.head_dim,
            "an incoming state does not fit its node");
    Index current = -1;
    for (Index done = 0; done < node.length;) {
      const Index slot = state.depth % kPage, count = std::min(kPage - slot, node.length - done);
      Recipe recipe{nullptr, nullptr, 0, {}};
      bool in_place = false;
      if (slot > 0) {
        Page* partial = state.pages.back().get();
        Index expected = slot;
        // A passing leaf leaves the room in a lasting page to a path that will last too.
        const bool may_claim = node.parent >= 0 || node.keep || node.has_children;
        in_place = may_claim && partial->filled.compare_exchange_strong(expected, slot + count);
        recipe = node.parent >= 0 ? recipes[last_recipe[node.parent]] : Recipe{partial, partial, slot, {}};
        std::erase_if(recipe.runs, [&](const Recipe::Run& run) { return run.slot >= slot; });
        if (!in_place) state.pages.pop_back();
      }
      if (!in_place) {
        state.pages.push_back(std::make_shared<Page>(empty.kv_heads * empty.head_floats()));
        recipe.page = state.pages.back().get();
        recipe.page->filled = slot + count;
      }
      if (in_place && node.parent >= 0) {
        current = last_recipe[node.parent];
      } else {
        current = recipes.size();
        recipes.push_back(std::move(recipe));
      }
      recipes[current].runs.push_back({slot, node.first_row + done, count});
      state.depth += count;
      done += count;
    }
    last_recipe.push_back(current);
    states.push_back(std::move(state));
  }
  return recipes;
}

}  // namespace

KeyValues KeyValues::cut(Index new_depth) const {
  require(0 <= new_depth && new_depth <= depth, "a state can only be cut within its depth");
  return {kv_heads, head_dim, new_depth, {pages.begin(), pages.begin() + divide_up(new_depth, kPage)}};
}

void KeyValues::unpack(float* to) const {
  for (Index token = 0; token < depth; ++token)
    for (auto offset : {key_offset, value_offset})
      for (Index head = 0; head < kv_heads; ++head)
        for (Index channel = 0; channel < head_dim; ++channel)
          *to++ = pages[token / kPage]->buffer.data()[head * head_floats() + offset(head_dim, token % kPage, channel)];
}

std::vector<KeyValues> attend(Cpu& cpu, const Plan& plan, const std::vector<const KeyValues*>& origins, Rows q, Rows k,
                              Rows v, Index head_dim, float scale, Index window, bool causal, Rows out) {
  require(q.count == plan.rows && k.count == plan.rows && v.count == plan.rows, "q, k and v need one row per planned token");
  require(head_dim > 0 && k.width > 0 && k.width == v.width && k.width % head_dim == 0,
          "k and v must hold the same whole number of heads");
  require(q.width > 0 && q.width % k.width == 0, "query heads must be a multiple of key/value heads");
  require(window >= 0, "the window must not be negative");
  require(Index(origins.size()) >= plan.origins, "the plan needs more incoming states");

  const KeyValues empty{k.width / head_dim, head_dim, 0, {}};
  const Index kv_heads = empty.kv_heads, group = q.width / k.width;
  std::vector<KeyValues> states;
  const std::vector<Recipe> recipes = lay_out(plan, origins, empty, states);
  cpu.for_each_row(recipes.size() * kv_heads, 4 * head_dim * divide_up(plan.rows, std::max<Index>(1, recipes.size())),
                   [&](Index task) { fill(recipes[task / kv_heads], empty, task % kv_heads, k, v); });

  std::vector<std::vector<float*>> tables(states.size());
  std::vector<Query> queries;
  for (size_t i = 0; i < states.size(); ++i) {
    for (const auto& page : states[i].pages) tables[i].push_back(page->buffer.data());
    const Plan::Node& node = plan.nodes[i];
    for (Index row = 0; row < node.length; ++row) {
      const Index newest = node.depth + (causal ? row : node.length - 1);
      queries.push_back({tables[i].data(), window ? std::max<Index>(0, newest + 1 - window) : 0, newest});
    }
  }
  run_attention(cpu, {q, out, queries.data(), group, head_dim, empty.padded_dim(), scale}, kv_heads);

  std::vector<KeyValues> kept;
  for (size_t i = 0; i < states.size(); ++i)
    if (plan.nodes[i].keep) kept.push_back(std::move(states[i]));
  return kept;
}

}  // namespace umbel
