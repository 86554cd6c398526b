// Chooses among a room's three builds. Include it in the room's namespace, after its `Kernels`.

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

inline const Kernels& active_kernels() {
#ifdef ATOM_FAST_X86
  if (simd::active_isa() >= simd::Isa::kAvx512) return avx512::kKernels;
  if (simd::active_isa() >= simd::Isa::kAvx2) return avx2::kKernels;
#endif
  return baseline::kKernels;
}
