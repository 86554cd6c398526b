// Work on the threads that torch itself uses.
//
// After each of its operations, torch's OpenMP threads spin for milliseconds. Between a model's
// layers and its head, threads of our own would have to fight them for the cores.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <cstddef>

#include "support/parallel.h"

namespace atom_fast {

using OpenMpParallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

inline bool is_forked = false;
inline const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

// Null if the process has no OpenMP, and in a forked child, whose pool has lost its threads.
inline OpenMpParallel* open_mp() {
  static void* const found = dlsym(RTLD_DEFAULT, "GOMP_parallel");
  return is_forked ? nullptr : reinterpret_cast<OpenMpParallel*>(found);
}

// Calls work(item) for every item below `items`. `threads` is torch's number, since a team of any
// other size would end or start threads in its pool.
template <typename Work>
void team_for(std::size_t items, std::size_t threads, const Work& work) {
  const auto each = [&](std::size_t item, std::size_t) { work(item); };
  OpenMpParallel* const parallel = items > 1 && threads > 1 ? open_mp() : nullptr;
  if (!parallel) return parallel_for(items, threads, each);
  WorkQueue queue(items);
  auto drain = [&] { queue.drain(0, [] {}, each); };
  parallel([](void* body) { (*static_cast<decltype(drain)*>(body))(); }, &drain, threads, 0);
  queue.rethrow();
}

}  // namespace atom_fast
