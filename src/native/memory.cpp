#include "memory.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <new>
#include <unordered_map>
#include <vector>

#include "system.h"

namespace umbel {
namespace {

constexpr Index kSlab = 64 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr Index kMostIdleBytes = 0;  // a recycled buffer would hide a use after free
#else
constexpr Index kMostIdleBytes = 64 << 20;
#endif

struct IdleBuffers {
  std::mutex mutex;
  std::unordered_map<Index, std::vector<void*>> by_size;
  Index bytes = 0;
};

// Never destroyed: arrays may outlive static destructors.
IdleBuffers& idle() {
  static IdleBuffers* const buffers = [] {
    around_fork([] { idle().mutex.lock(); }, [] { idle().mutex.unlock(); }, [] { idle().mutex.unlock(); });
    return new IdleBuffers;
  }();
  return *buffers;
}

// Eight sizes per power of two, so that passes of similar size share buffers.
Index size_class(Index bytes) {
  return round_up(std::max(bytes, kCacheLine), std::max<Index>(kCacheLine, std::bit_floor(uint64_t(bytes)) / 8));
}

}  // namespace

Buffer::Buffer(Index floats) : bytes_(size_class(floats * Index(sizeof(float)))) {
  IdleBuffers& pool = idle();
  {
    std::lock_guard lock(pool.mutex);
    if (auto found = pool.by_size.find(bytes_); found != pool.by_size.end() && !found->second.empty()) {
      data_ = static_cast<float*>(found->second.back());
      found->second.pop_back();
      pool.bytes -= bytes_;
      return;
    }
  }
  data_ = static_cast<float*>(allocate_aligned(bytes_));
}

Buffer::~Buffer() {
  if (bytes_ > kMostIdleBytes / 2) {
    free_aligned(data_);
    return;
  }
  IdleBuffers& pool = idle();
  std::lock_guard lock(pool.mutex);
  if (pool.bytes + bytes_ > kMostIdleBytes) {  // start afresh, or sizes no longer in use would hold the room
    for (auto& [size, buffers] : pool.by_size)
      for (void* buffer : buffers) free_aligned(buffer);
    pool.by_size.clear();
    pool.bytes = 0;
  }
  try {
    pool.by_size[bytes_].push_back(data_);
    pool.bytes += bytes_;
  } catch (const std::bad_alloc&) {
    free_aligned(data_);
  }
}

std::shared_ptr<void> Arena::allocate(Index bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (!slab_ || used_ + bytes > size_) {
    const Index size = round_up(std::max(bytes, kSlab), kHugePage);
    slab_ = map_pages(size);
    used_ = 0;
    size_ = size;
  }
  used_ += bytes;
  return std::shared_ptr<void>(slab_, slab_.get() + used_ - bytes);
}

}  // namespace umbel
