// What differs between operating systems.
#pragma once

#include <memory>

#include "kernels/kernels.h"

namespace umbel {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;

// Both throw a std::bad_alloc that says how much was wanted.
void* allocate_aligned(Index bytes);
// Zeroed, and on huge pages where the system has them.
std::shared_ptr<char> map_pages(Index bytes);

void free_aligned(void* block);

// As pthread_atfork.
void around_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

}  // namespace umbel
