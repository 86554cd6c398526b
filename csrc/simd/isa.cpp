#include "simd/isa.h"

#include <atomic>
#include <stdexcept>

#ifdef ATOM_FAST_X86
#include <cpuid.h>
#endif

namespace atom_fast::simd {
namespace {

bool has_avx2() {
#ifdef ATOM_FAST_X86
  // Older Clang has no name for F16C or LZCNT in __builtin_cpu_supports.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool lzcnt = __get_cpuid(0x80000001, &eax, &ebx, &ecx, &edx) && (ecx & bit_LZCNT);
  __builtin_cpu_init();
  return f16c && lzcnt && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
         __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt") &&
         __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

bool has_avx512() {
#ifdef ATOM_FAST_X86
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi") &&
         __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vpopcntdq") &&
         __builtin_cpu_supports("gfni");
#else
  return false;
#endif
}

std::atomic<Isa> chosen{available_isas().back()};

}  // namespace

Isa active_isa() { return chosen.load(std::memory_order_relaxed); }

std::string isa_name(Isa isa) {
  if (isa == Isa::kAvx512) return "avx512";
  if (isa == Isa::kAvx2) return "avx2";
#ifdef ATOM_FAST_X86
  return "sse2";
#else
  return "neon";
#endif
}

std::vector<Isa> available_isas() {
  if (has_avx512()) return {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512};
  if (has_avx2()) return {Isa::kBaseline, Isa::kAvx2};
  return {Isa::kBaseline};
}

void set_isa(const std::string& name) {
  std::string choices;
  for (Isa isa : available_isas()) {
    if (isa_name(isa) == name) return chosen.store(isa);
    choices += (choices.empty() ? "" : ", ") + isa_name(isa);
  }
  throw std::invalid_argument("ATOM_FAST_ISA is '" + name + "', but this processor runs " +
                              choices);
}

}  // namespace atom_fast::simd
