#include "workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <cfenv>
#endif

#include "memory.h"
#include "system.h"

namespace umbel {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(300);

std::atomic<int> forks{0};
std::mutex replacing;  // of a crew, in a forked child
[[maybe_unused]] const bool hooked =
    (around_fork([] { replacing.lock(); }, [] { replacing.unlock(); }, [] { ++forks, replacing.unlock(); }), true);

// Another library may have left this thread flushing subnormals or rounding differently.
#if defined(__x86_64__)
struct StandardArithmetic {
  const unsigned saved = _mm_getcsr();
  StandardArithmetic() { _mm_setcsr(0x1f80); }
  ~StandardArithmetic() { _mm_setcsr(saved); }
};
void relax() { _mm_pause(); }
#else
struct StandardArithmetic {
  std::fenv_t saved;
  StandardArithmetic() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved); }
};
void relax() { asm volatile(""); }
#endif

// Whether `ready` came true within kSpinTime. Yields, in case the awaited thread needs this core.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      relax();
    }
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

struct Workers::Crew {
  const int born = forks;
  std::mutex turn, sleep;
  std::condition_variable work_came, work_done;
  std::vector<std::thread> helpers;
  std::unique_ptr<Buffer> scratch;
  Index scratch_floats = 0;
  const Task* task = nullptr;
  bool closing = false;
  // Each thread's tasks, as first << 32 | end. It takes them from the front, and others from the back.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};
  };
  std::vector<Share> shares;
  alignas(64) std::atomic<uint64_t> jobs{0};
  alignas(64) std::atomic<Index> unfinished{0};

  explicit Crew(int threads) : shares(threads) {}

  ~Crew() {
    {
      std::lock_guard lock(sleep);
      closing = true;
    }
    work_came.notify_all();
    for (std::thread& helper : helpers) helper.join();
  }

  // A task's number, or -1.
  Index claim(int owner, bool from_front) {
    std::atomic<uint64_t>& range = shares[owner].range;
    for (uint64_t seen = range; seen >> 32 < uint32_t(seen);) {
      if (range.compare_exchange_weak(seen, from_front ? seen + (1ull << 32) : seen - 1))
        return from_front ? seen >> 32 : uint32_t(seen) - 1;
    }
    return -1;
  }

  // The job is read only after a claim, and a claim keeps it from ending.
  void drain(int thread) {
    const int threads = shares.size();
    Index done = 0;
    for (int offset = 0; offset < threads; ++offset)
      for (Index number; (number = claim((thread + offset) % threads, offset == 0)) >= 0; ++done)
        (*task)(number, scratch->data() + thread * scratch_floats);
    if (done && (unfinished -= done) == 0 && thread != 0) {
      std::lock_guard lock(sleep);
      work_done.notify_one();
    }
  }

  void help(int thread) {
    const StandardArithmetic arithmetic;
    for (uint64_t seen = 0;;) {
      if (!spin_until([&] { return jobs != seen; })) {
        std::unique_lock lock(sleep);
        work_came.wait(lock, [&] { return closing || jobs != seen; });
        if (closing) return;
      }
      seen = jobs;
      drain(thread);
    }
  }
};

Workers::Workers(int threads) : threads_(threads), crew_(std::make_unique<Crew>(std::max(threads, 1))) {}

// A forked child inherits the crew but not its threads, so it can neither use nor join them.
Workers::~Workers() {
  if (crew_->born != forks) (void)crew_.release();
}

void Workers::run(Index tasks, Index scratch_floats, const Task& task) {
  if (forks > 0) {
    const std::lock_guard lock(replacing);
    if (crew_->born != forks) {
      auto fresh = std::make_unique<Crew>(threads_);
      (void)crew_.release();
      crew_ = std::move(fresh);
    }
  }
  Crew& crew = *crew_;
  const std::lock_guard turn(crew.turn);
  const StandardArithmetic arithmetic;
  if (!crew.scratch || scratch_floats > crew.scratch_floats) {
    const Index floats = round_up(scratch_floats, 1024);
    crew.scratch = std::make_unique<Buffer>(floats * threads_);
    crew.scratch_floats = floats;
  }
  if (tasks <= 1 || threads_ == 1) {
    for (Index number = 0; number < tasks; ++number) task(number, crew.scratch->data());
    return;
  }
  while (int(crew.helpers.size()) + 1 < threads_)
    crew.helpers.emplace_back([&crew, thread = int(crew.helpers.size()) + 1] { crew.help(thread); });

  crew.task = &task;
  crew.unfinished = tasks;
  for (int thread = 0; thread < threads_; ++thread)
    crew.shares[thread].range = uint64_t(divide_up(tasks * thread, threads_)) << 32 | divide_up(tasks * (thread + 1), threads_);
  {
    std::lock_guard lock(crew.sleep);
    ++crew.jobs;
  }
  crew.work_came.notify_all();
  crew.drain(0);
  if (!spin_until([&] { return crew.unfinished == 0; })) {
    std::unique_lock lock(crew.sleep);
    crew.work_done.wait(lock, [&] { return crew.unfinished == 0; });
  }
}

}  // namespace umbel
