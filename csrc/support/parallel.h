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

// Hands out items to the threads that drain it, and keeps the first exception.
class WorkQueue {
 public:
  explicit WorkQueue(std::size_t items) : items_(items) {}

  template <typename First, typename Work>
  void drain(std::size_t worker, const First& first, const Work& work) {
    try {
      if (worker == 0) first();
      for (std::size_t item = next_++; item < items_; item = next_++) work(item, worker);
    } catch (...) {
      next_ = items_;
      const std::lock_guard<std::mutex> guard(failure_lock_);
      if (!failure_) failure_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const std::size_t items_;
  std::atomic<std::size_t> next_{0};
  std::exception_ptr failure_;
  std::mutex failure_lock_;
};

// Calls work(item, worker) for every item below `items`, on up to `threads` threads, the caller's
// among them as worker 0. The caller runs first() before its share, while the others set to work.
// Rethrows the first exception once all have stopped.
//
// Threads are started for each call. That costs tens of microseconds, so callers ask for them only
// on long work, and it leaves no pool to go stale in a forked DataLoader worker.
template <typename First, typename Work>
void parallel_for(std::size_t items, std::size_t threads, const First& first, const Work& work) {
  WorkQueue queue(items);
  const auto drain = [&](std::size_t worker) { queue.drain(worker, first, work); };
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
  queue.rethrow();
}

template <typename Work>
void parallel_for(std::size_t items, std::size_t threads, const Work& work) {
  parallel_for(items, threads, [] {}, work);
}

}  // namespace atom_fast
