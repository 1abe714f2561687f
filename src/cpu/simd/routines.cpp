// Compiled once for each instruction set.
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/gemv.hpp"
#include "cpu/simd/gemv_tokens.hpp"
#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/pack.hpp"
#include "cpu/simd/plane_kernel.hpp"
#include "cpu/simd/plane_packer.hpp"

QG_END_TARGET

namespace quantgemm::simd {
namespace {

template <class Arithmetic, int... i>
constexpr GemmRoutines make_gemm_routines(std::integer_sequence<int, i...> /*tokens*/) {
  return {Arithmetic::elements_per_word,
          lanes,
          strip_tokens,
          strip_channels,
          gemv_tokens<Arithmetic>,
          pack_a<Arithmetic>,
          pack_b<Arithmetic>,
          {run_microkernel<Arithmetic, i + 1>...},
          pack_gemv_tokens<Arithmetic>,
          run_gemv<Arithmetic>};
}

}  // namespace

const Routines& QG_ROUTINES() {
  constexpr auto tokens = std::make_integer_sequence<int, strip_tokens>();
  static constexpr Routines routines{
      .integers = make_gemm_routines<IntegerArithmetic>(tokens),
#ifdef QG_AVX512_BF16
      .bf16 = make_gemm_routines<Bf16Arithmetic>(tokens),
#endif
      .f32 = make_gemm_routines<F32Arithmetic>(tokens),
#if QG_LANES >= 8
      .planes = {PlaneArithmetic::max_range_k, pack_planes, run_plane_kernel},
#endif
      .store_tile = store_tile,
      .find_amax = find_amax,
      .quantize = quantize,
      .find_group_scales = find_group_scales,
      .find_outlier_columns = find_outlier_columns,
      .combine = {combine_token<Type::f32>, combine_token<Type::f16>, combine_token<Type::bf16>},
  };
  return routines;
}

}  // namespace quantgemm::simd
