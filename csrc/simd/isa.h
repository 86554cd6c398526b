// The choice of instruction set, made at run time.
//
// A vector kernel is written once, in a .inl file with no includes of its own. Each room compiles
// it for each target: in baseline.cpp as it is, and in avx2.cpp and avx512.cpp between
// ATOM_FAST_BEGIN_... and ATOM_FAST_END_TARGET, each time inside a namespace named after the
// target. Headers are included before that region, so no shared inline function is ever built with
// instructions that the processor may lack. A room that AVX-512 does not speed up runs AVX2 there.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#define ATOM_FAST_X86 1
// GCC 12 warns of the vectors that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#define ATOM_FAST_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define ATOM_FAST_BEGIN_TARGET(features) \
  ATOM_FAST_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ATOM_FAST_END_TARGET _Pragma("clang attribute pop")
#else
#define ATOM_FAST_BEGIN_TARGET(features) \
  _Pragma("GCC push_options") ATOM_FAST_PRAGMA(GCC target(features))
#define ATOM_FAST_END_TARGET _Pragma("GCC pop_options")
#endif
// clang-format off: each list must stay one string literal.
#define ATOM_FAST_BEGIN_AVX2 ATOM_FAST_BEGIN_TARGET("avx2,bmi,bmi2,f16c,fma,lzcnt,popcnt")
#define ATOM_FAST_BEGIN_AVX512 \
  ATOM_FAST_BEGIN_TARGET("avx2,bmi,bmi2,f16c,fma,lzcnt,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2,avx512vpopcntdq,gfni")
// clang-format on
#elif defined(__aarch64__)
#define ATOM_FAST_NEON 1
#include <arm_neon.h>
#else
#error "atom_fast builds for x86-64 and 64-bit Arm"
#endif

namespace atom_fast::simd {

// The baseline is SSE2 on x86-64 and NEON on Arm. Each set includes those before it. AVX-512 is
// that of Ice Lake and Zen 4, with VNNI, VBMI2 and GFNI: earlier ones slow their clock to run it.
enum class Isa { kBaseline, kAvx2, kAvx512 };

Isa active_isa();
std::string isa_name(Isa isa);

// What this processor can run, slowest first.
std::vector<Isa> available_isas();

// Throws std::invalid_argument unless the name is that of an available instruction set.
void set_isa(const std::string& name);

}  // namespace atom_fast::simd
