// Python's view of the mixers: the plan, the kinds of state, and the calls that take them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "key_values.h"
#include "recurrent.h"

namespace umbel {
namespace {

using namespace nb::literals;
using Storage = std::vector<std::pair<uintptr_t, Index>>;

// Calls mix(origins, out) without the GIL, while the incoming states are held.
template <class State, class Mix>
std::pair<Array, std::vector<State>> mixed(const Plan& plan, nb::sequence incoming, Index width, Mix mix) {
  const nb::tuple held(incoming);
  std::vector<const State*> origins;
  for (nb::handle state : held) {
    require(state.is_none() || nb::isinstance<State>(state), "an incoming state is of another kind of layer");
    origins.push_back(state.is_none() ? nullptr : nb::cast<const State*>(state));
  }
  std::vector<State> kept;
  Array rows = produce(plan.rows, width, [&](Rows out) { kept = mix(origins, out); });
  return {rows, std::move(kept)};
}

auto bound_attention(Cpu& cpu, const Plan& plan, nb::sequence incoming, InputRows q, InputRows k, InputRows v,
                     Index head_dim, float scale, Index window) {
  return mixed<KeyValues>(plan, incoming, q.shape(1), [&](const auto& origins, Rows out) {
    return attend(cpu, plan, origins, view(q), view(k), view(v), head_dim, scale, window, true, out);
  });
}

Array bound_mutual_attention(Cpu& cpu, InputRows q, InputRows k, InputRows v, Index head_dim, float scale) {
  const Plan plan({Index(q.shape(0))}, {-1}, {0}, {false});
  return produce(plan.rows, q.shape(1),
                 [&](Rows out) { attend(cpu, plan, {nullptr}, view(q), view(k), view(v), head_dim, scale, 0, false, out); });
}

auto bound_convolve(Cpu& cpu, const Plan& plan, nb::sequence incoming, InputRows x, InputRows taps,
                    std::optional<InputVector<float>> bias, Activation activation) {
  return mixed<Recurrent>(plan, incoming, x.shape(1), [&](const Origins& origins, Rows out) {
    return convolve(cpu, plan, origins, view(x), view(taps), bias ? view(*bias) : std::span<const float>{}, activation, out);
  });
}

auto bound_scan(Cpu& cpu, const Plan& plan, nb::sequence incoming, InputRows q, InputRows k, InputRows v, Index key_dim,
                InputRows decay, InputRows strength, std::optional<InputRows> carry,
                std::optional<InputVector<float>> skip, bool delta) {
  require(!skip || skip->size() == decay.shape(1), "the skip must have one number per head");
  require(!(delta && carry), "the delta rule takes no carry");
  const Rule rule = delta ? Rule::kDelta : carry ? Rule::kTrapezoid : Rule::kPlain;
  return mixed<Recurrent>(plan, incoming, v.shape(1), [&](const Origins& origins, Rows out) {
    return scan(cpu, plan, origins,
                {rule, view(q), view(k), view(v), out, view(decay), view(strength), carry ? view(*carry) : Rows{},
                 skip ? skip->data() : nullptr, 0, key_dim, 0, 0});
  });
}

auto bound_turn(Cpu& cpu, const Plan& plan, nb::sequence incoming, InputRows q, InputRows k, InputVector<float> q_bias,
                InputVector<float> k_bias, InputRows step, InputRows speeds) {
  const Index heads = step.shape(1), width = q_bias.size();
  require(heads > 0 && width % heads == 0 && Index(k_bias.size()) == width, "the biases must hold whole heads");
  return mixed<Recurrent>(plan, incoming, 2 * width, [&](const Origins& origins, Rows out) {
    return turn(cpu, plan, origins,
                {view(q), view(k), out, view(step), view(speeds), q_bias.data(), k_bias.data(), 0, width / heads});
  });
}

auto bound_pool(Cpu& cpu, const Plan& plan, nb::sequence incoming, InputRows x, InputVector<int64_t> counts) {
  return mixed<Recurrent>(plan, incoming, 2 * x.shape(1),
                          [&](const Origins& origins, Rows out) { return pool(cpu, plan, origins, view(x), view(counts), out); });
}

}  // namespace

void bind_mixers(nb::module_& module, nb::class_<Cpu>& cpu) {
  using Indices = const std::vector<Index>&;
  nb::class_<Plan>(module, "Plan").def(nb::init<Indices, Indices, Indices, const std::vector<bool>&>());

  nb::class_<KeyValues>(module, "KeyValues")
      .def("cut", &KeyValues::cut)
      .def("storage",
           [](const KeyValues& state) {
             Storage blocks;
             for (const auto& page : state.pages) blocks.emplace_back(uintptr_t(page->buffer.data()), page->buffer.bytes());
             return blocks;
           })
      .def("numbers", [](const KeyValues& state) {
        return produce(state.depth, 2 * state.kv_heads * state.head_dim, [&](Rows out) { state.unpack(out.data); });
      });

  nb::class_<Recurrent>(module, "Recurrent")
      .def("storage", [](const Recurrent& state) { return Storage{{uintptr_t(state.row(0)), state.buffer->bytes()}}; })
      .def("numbers", [](const Recurrent& state) {
        return produce(1, state.count * state.width, [&](Rows out) { std::copy_n(state.row(0), out.width, out.data); });
      });

  cpu.def("attention", bound_attention)
      .def("mutual_attention", bound_mutual_attention)
      .def("convolve", bound_convolve, "plan"_a, "incoming"_a, "x"_a, "taps"_a, "bias"_a.none(), "activation"_a)
      .def("scan", bound_scan, "plan"_a, "incoming"_a, "q"_a, "k"_a, "v"_a, "key_dim"_a, "decay"_a, "strength"_a,
           "carry"_a.none(), "skip"_a.none(), "delta"_a)
      .def("turn", bound_turn)
      .def("pool", bound_pool);
}

}  // namespace umbel
