// The choice of instruction set, made at run time.
//
// A vector kernel is written once, in a .inl file with no includes of its own. Each room compiles
// it twice: in baseline.cpp as it is, and in avx2.cpp between ATOM_FAST_BEGIN_AVX2 and
// ATOM_FAST_END_AVX2, each time inside a namespace named after the target. Headers are included
// before that region, so no shared inline function is ever built with AVX2 instructions.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#define ATOM_FAST_X86 1
#include <immintrin.h>
#if defined(__clang__)
// _Pragma takes one string literal, which must not be split.
// clang-format off
#define ATOM_FAST_BEGIN_AVX2 \
  _Pragma("clang attribute push(__attribute__((target(\"avx2,bmi,bmi2,f16c,lzcnt,popcnt\"))), apply_to = function)")
// clang-format on
#define ATOM_FAST_END_AVX2 _Pragma("clang attribute pop")
#else
#define ATOM_FAST_BEGIN_AVX2 \
  _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,bmi,bmi2,f16c,lzcnt,popcnt\")")
#define ATOM_FAST_END_AVX2 _Pragma("GCC pop_options")
#endif
#elif defined(__aarch64__)
#define ATOM_FAST_NEON 1
#include <arm_neon.h>
#else
#error "atom_fast builds for x86-64 and 64-bit Arm"
#endif

namespace atom_fast::simd {

// The baseline is SSE2 on x86-64 and NEON on Arm.
enum class Isa { kBaseline, kAvx2 };

Isa active_isa();
std::string isa_name(Isa isa);

// What this processor can run, slowest first.
std::vector<Isa> available_isas();

// Throws std::invalid_argument unless the name is that of an available instruction set.
void set_isa(const std::string& name);

}  // namespace atom_fast::simd
