// The vector parts of the head. kernels.inl is their body.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "head/head.h"
#include "head/table.h"
#include "simd/float_types.h"
#include "simd/isa.h"
#include "support/team.h"

namespace atom_fast::head {

struct Kernels {
  void (*multiply)(const Head&, const std::vector<Query>&, Tokens);
  void (*bound)(const Head&, const Table&, const std::vector<Probe>&, int planes, Tokens);
  void (*fill)(const Matrix& weights, Table&, Tokens);
};

#include "simd/dispatch.inl"

// torch.set_flush_denormal reaches only the calling thread, and the bits must not depend on that.
class KeepingSubnormals {
 public:
  KeepingSubnormals() : saved_(read()) { write(saved_ & ~kFlush); }
  KeepingSubnormals(const KeepingSubnormals&) = delete;
  ~KeepingSubnormals() { write(saved_); }

 private:
#ifdef ATOM_FAST_X86
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t bits) { _mm_setcsr(bits); }
#else
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif

  const std::uint64_t saved_;
};

constexpr std::size_t kLeastSharedEffort = 1 << 19;

// Calls work(part) on parts of the tokens, a few for each thread. `effort` is one token's, in
// weights. Little work stays on this thread: a team waits for milliseconds if a core is taken.
template <typename Work>
void for_parts(Tokens tokens, std::size_t effort, std::size_t threads, const Work& work) {
  if (tokens.count * effort < kLeastSharedEffort) threads = 1;
  const std::size_t share = std::min<std::size_t>(tokens.count / (2 * threads), 1024);
  const std::size_t size = (std::max(share, (1 << 14) / effort) + 16) / 16 * 16;
  team_for((tokens.count + size - 1) / size, threads, [&](std::size_t part) {
    const KeepingSubnormals guard;
    const std::size_t skipped = part * size;
    work(Tokens{tokens.listed, tokens.first + skipped, std::min(size, tokens.count - skipped)});
  });
}

}  // namespace atom_fast::head
