// Prints a digest of the kernels' results for each instruction set that this machine has, and fails if a row's bits
// depend on its batch or on the threads. It needs no Python, so it also runs under an emulator: see scripts/emulate.
#include <bit>
#include <cstdio>
#include <cstring>
#include <random>

#include "key_values.h"
#include "matrix.h"
#include "recurrent.h"

using namespace umbel;

namespace {

struct Numbers {
  Numbers(Index count, Index width, unsigned seed = 0) : values(count * width), rows{values.data(), count, width, width} {
    std::mt19937 draw(seed);
    for (float& value : values) value = float(int(draw() >> 8) - (1 << 23)) * 0x1p-23f;
  }
  Rows from(Index first) const { return {row_of(rows, first), rows.count - first, rows.width, rows.stride}; }

  std::vector<float> values;
  Rows rows;
};

uint64_t digest(uint64_t so_far, const std::vector<float>& values) {
  for (float value : values) so_far = (so_far ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3u;
  return so_far;
}

std::vector<float> gated(Cpu& cpu, Precision precision, Rows x) {
  const Numbers weights(77, x.width, 1), bias(1, 77, 2);
  std::vector<uint16_t> halves;
  for (float weight : weights.values) halves.push_back(std::bit_cast<uint32_t>(weight) >> 16);
  const Matrix matrix(cpu, halves.data(), 77, x.width, Form::kPairs, precision == Precision::kInt8, bias.values);
  Numbers out(x.count, 77);
  multiply(cpu, {{x, {}, out.rows, &matrix.packed(), &matrix.packed(), Activation::kSilu, {}}}, precision);
  return out.values;
}

uint64_t products(Cpu& one, Cpu& three, Precision precision) {
  uint64_t result = 0;
  for (Index width : {3, 192, 259}) {
    const Numbers x(19, width);
    const std::vector<float> whole = gated(one, precision, x.rows), exact = gated(one, Precision::kFp32, x.rows);
    double error = 0, size = 0;
    for (size_t i = 0; i < whole.size(); ++i) error += (whole[i] - exact[i]) * (whole[i] - exact[i]), size += exact[i] * exact[i];
    require(error < 4e-4 * size, "a product is more than 2% from fp32's");
    for (Index first = 0; first < 19; ++first) {
      const std::vector<float> part = gated(three, precision, x.from(first));
      require(!std::memcmp(part.data(), &whole[first * 77], 4 * part.size()), "a row's bits depend on its company");
    }
    result = digest(result, whole);
  }
  return result;
}

uint64_t mixers(Cpu& cpu) {
  const Plan plan({1000, 9, 66}, {-1, 0, 0}, {0, 1000, 1000}, {false, false, false});
  const Numbers q(plan.rows, 80, 1), k(plan.rows, 40, 2), v(plan.rows, 40, 3), gates(plan.rows, 2, 4), taps(4, 80, 5);
  Numbers out(plan.rows, 80), narrow(plan.rows, 40);
  attend(cpu, plan, {nullptr}, q.rows, k.rows, v.rows, 20, 0.9f, 0, true, out.rows);
  uint64_t result = digest(0, out.values);
  convolve(cpu, plan, {nullptr}, q.rows, taps.rows, {}, Activation::kGelu, out.rows);
  scan(cpu, plan, {nullptr}, {Rule::kPlain, v.rows, k.rows, v.rows, narrow.rows, gates.rows, gates.rows, {}, nullptr, 0, 20, 0, 0});
  result = digest(digest(result, out.values), narrow.values);
  cpu.kernels.layer_norm(q.values.data(), k.values.data(), v.values.data(), 70, 1e-5f, row_of(out.rows, 0));
  cpu.kernels.log_softmax(q.values.data(), 70, row_of(out.rows, 1));
  cpu.kernels.rope_angles(1234, k.values.data(), 20, 1, row_of(out.rows, 2));
  cpu.kernels.rope(q.values.data(), row_of(out.rows, 2), 20, 70, 70, row_of(out.rows, 3));
  return digest(result, out.values);
}

}  // namespace

int main() {
  using Hex = unsigned long long;
  for (const std::string& name : instruction_sets(false)) {
    Cpu one(name, 1), three(name, 3);
    std::printf("fp32 %016llx int8 %016llx mixers %016llx bf16 %016llx %s\n", Hex(products(one, three, Precision::kFp32)),
                Hex(products(one, three, Precision::kInt8)), Hex(mixers(three)), Hex(products(one, three, Precision::kBf16)),
                name.c_str());
  }
}
