#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace atom_fast {

// Calls work(item, worker) for every item below `items`, on up to `threads` threads, the caller's
// among them as worker 0. The caller runs first() before its share, while the others set to work.
// Rethrows the first exception once all have stopped.
//
// Threads are started for each call. That costs tens of microseconds, so callers ask for them only
// on long work, and it leaves no pool to go stale in a forked DataLoader worker.
template <typename First, typename Work>
void parallel_for(std::size_t items, std::size_t threads, const First& first, const Work& work) {
  std::atomic<std::size_t> next{0};
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto drain = [&](std::size_t worker) {
    try {
      if (worker == 0) first();
      for (std::size_t item = next++; item < items; item = next++) work(item, worker);
    } catch (...) {
      next = items;
      const std::lock_guard<std::mutex> guard(failure_lock);
      if (!failure) failure = std::current_exception();
    }
  };
  std::vector<std::thread> helpers;
  threads = std::min(threads, items);
  if (threads > 1) helpers.reserve(threads - 1);
  try {
    for (std::size_t worker = 1; worker < threads; ++worker) helpers.emplace_back(drain, worker);
  } catch (const std::system_error&) {
    // The threads that did start share the work.
  }
  drain(0);
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

template <typename Work>
void parallel_for(std::size_t items, std::size_t threads, const Work& work) {
  parallel_for(items, threads, [] {}, work);
}

}  // namespace atom_fast
