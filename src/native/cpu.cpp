#include "cpu.h"

#include <chrono>

namespace umbel {

namespace sets {
extern const Kernels generic, emulated_bf16, avx2, avx512, avx512_bf16;
}

namespace {

std::vector<const Kernels*> runnable_sets() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back(&sets::avx512_bf16);
      found.push_back(&sets::avx512);
    }
    found.push_back(&sets::avx2);
  }
#endif
  found.push_back(&sets::generic);
  return found;
}

const Kernels& set_named(const std::string& name) {
  for (const Kernels* set : runnable_sets())
    if (name == set->name) return *set;
  require(name == sets::emulated_bf16.name, "this machine cannot run that instruction set");
  return sets::emulated_bf16;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : runnable_sets()) names.push_back(set->name);
  return names;
}

Cpu::Cpu(const std::string& instruction_set, int threads) : kernels(set_named(instruction_set)), workers(threads) {
  require(threads >= 1, "threads must be at least 1");
}

double Cpu::peak(Index rounds, bool bf16) {
  std::vector<double> operations(workers.count() * 16);
  const auto start = std::chrono::steady_clock::now();
  workers.run(operations.size(), 0, [&](Index task, float*) { operations[task] = kernels.peak(rounds, bf16); });
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return operations[0] * operations.size() / seconds.count();
}

}  // namespace umbel
