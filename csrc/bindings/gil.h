#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <exception>
#include <thread>

namespace atom_fast::bindings {

// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding it.
// That aborts the process if it leaves a destructor, as it does with pybind11's guards. With these,
// the thread sleeps until the process ends instead.
[[noreturn]] inline void sleep_until_exit() {
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

// Lets go of the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      sleep_until_exit();
    }
  }

 private:
  PyThreadState* thread_;
};

template <typename Work>
void with_gil(const Work& work) {
  PyGILState_STATE before{};
  try {
    before = PyGILState_Ensure();
    work();
  } catch (const std::exception&) {
    PyGILState_Release(before);
    throw;
  } catch (...) {
    sleep_until_exit();
  }
  PyGILState_Release(before);
}

}  // namespace atom_fast::bindings
