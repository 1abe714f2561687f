#include <algorithm>

#include "cpu/routines.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace quantgemm::simd {

// CMakeLists.txt compiles simd/routines.cpp once for each of these.
const Routines& get_portable_routines();
const Routines& get_avx2_routines();
const Routines& get_avx512_vnni_routines();
const Routines& get_avx512_bf16_routines();
const Routines& get_neon_dot_routines();

std::span<const InstructionSet> list_instruction_sets() {
  static const auto sets = [] {
    const InstructionSet portable{"portable", true, get_portable_routines};
#if defined(__x86_64__)
#define QG_HAS(feature) (__builtin_cpu_supports(feature) != 0)
    __builtin_cpu_init();
    const bool avx2 = QG_HAS("avx2") && QG_HAS("fma") && QG_HAS("f16c");
    const bool vnni = avx2 && QG_HAS("avx512f") && QG_HAS("avx512bw") && QG_HAS("avx512dq") &&
                      QG_HAS("avx512vl") && QG_HAS("avx512vnni");
    const bool bf16 = vnni && QG_HAS("avx512bf16") && QG_HAS("avx512vbmi");
    auto list = std::to_array<InstructionSet>({portable,
                                               {"avx2", avx2, get_avx2_routines},
                                               {"avx512_vnni", vnni, get_avx512_vnni_routines},
                                               {"avx512_bf16", bf16, get_avx512_bf16_routines}});
    // Intel's vdpbf16ps computes half as many products per cycle as its FP32 FMA.
    if (__builtin_cpu_is("intel") != 0) std::swap(list[2], list[3]);
    return list;
#elif defined(__aarch64__) && defined(__linux__)
    const bool add_dot_product = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    return std::to_array<InstructionSet>(
        {portable, {"neon_dot", add_dot_product, get_neon_dot_routines}});
#else
    return std::array{portable};
#endif
  }();
  return sets;
}

const Routines& get_fastest_routines() {
  const auto sets = list_instruction_sets();
  return std::find_if(sets.rbegin(), sets.rend(), [](const auto& set) { return set.is_supported; })
      ->get_routines();
}

}  // namespace quantgemm::simd
