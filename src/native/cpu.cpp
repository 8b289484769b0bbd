#include "cpu.h"

#include <chrono>
#include <cstring>

namespace umbel {
namespace {

template <class Action>
double seconds(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Cpu::Cpu(const std::string& instruction_set, int threads) : Set(set_named(instruction_set)), workers(threads) {
  require(threads >= 1, "threads must be at least 1");
}

double Cpu::peak(Index rounds, Precision precision) {
  std::vector<double> operations(workers.count() * 16);
  const double taken = seconds([&] {
    workers.run(operations.size(), 0, [&](Index task, float*) { operations[task] = products.peak(rounds, form_at(precision)); });
  });
  return operations[0] * operations.size() / taken;
}

double Cpu::bandwidth(Index bytes) {
  constexpr Index kPiece = 2 << 20;
  const Index pieces = divide_up(bytes, kPiece);
  const std::shared_ptr<void> block = Arena().allocate(pieces * kPiece);
  auto piece = [&](Index number) { return static_cast<float*>(block.get()) + number * kPiece / 4; };
  workers.run(pieces, 0, [&](Index number, float*) { std::memset(piece(number), 0, kPiece); });
  auto read = [&](Index number, float* sink) { *sink = kernels.read_through(piece(number), kPiece / 4); };
  double best = 0;
  for (int repeat = 0; repeat < 5; ++repeat) best = std::max(best, pieces * kPiece / seconds([&] { workers.run(pieces, 1, read); }));
  return best;
}

}  // namespace umbel
