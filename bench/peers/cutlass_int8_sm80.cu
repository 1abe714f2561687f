// A W8A8 GEMM as CUTLASS 2.x makes it for sm80, for bench/dense.py to load.

// clang-format off: the visitors' headers do not include what they need.
#include <cutlass/gemm/device/gemm_universal.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
// clang-format on

#include <array>

#include "operands.hpp"

namespace peer {

using cute::_0, cute::_1, cute::Stride, cutlass::bfloat16_t, cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;
namespace fusion = cutlass::epilogue::threadblock;

constexpr auto nearest = cutlass::FloatRoundStyle::round_to_nearest;
constexpr auto as_is = cutlass::ComplexTransform::kNone;

template <class Result>
using Multiply = fusion::VisitorCompute<cutlass::multiplies, Result, float, nearest>;

template <class Tile, int stages>
cutlass::Status run(const Operands& x, cudaStream_t stream) {
  using Warp = GemmShape<64, 64, Tile::kK>;
  using Threads = fusion::OutputTileThreadLayout<Tile, Warp, bfloat16_t, 8, 1>;
  using TokenScale = fusion::VisitorColBroadcast<Threads, float, Stride<_1, _0, _0>>;
  using ChannelScale = fusion::VisitorRowBroadcast<Threads, float, Stride<_0, _1, _0>>;
  using Scaling =
      fusion::Sm80EVT<Multiply<bfloat16_t>, TokenScale,
                      fusion::Sm80EVT<Multiply<float>, ChannelScale, fusion::VisitorAccFetch>>;
  using Store = fusion::VisitorAuxStore<Threads, bfloat16_t, nearest, Stride<std::int64_t, _1, _0>>;
  using Epilogue = fusion::Sm80EVT<Store, Scaling>;
  using Kernel = typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
      std::int8_t, RowMajor, as_is, 16, std::int8_t, ColumnMajor, as_is, 16, bfloat16_t, RowMajor,
      8, std::int32_t, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80, Tile, Warp,
      GemmShape<16, 8, 32>, Epilogue, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>,
      stages, cutlass::arch::OpMultiplyAddSaturate, 1>::GemmKernel;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  const typename Epilogue::Arguments epilogue{{{x.token_scales}, {{x.channel_scales}, {}, {}}, {}},
                                              {x.d, {x.n, _1{}, _0{}}}};
  const typename Gemm::Arguments arguments(cutlass::gemm::GemmUniversalMode::kGemm, {x.m, x.n, x.k},
                                           1, epilogue, x.a, x.b, nullptr, nullptr, 0, 0, 0, 0, x.k,
                                           x.k, 0, 0);
  const cutlass::Status status = Gemm::can_implement(arguments);
  return status == cutlass::Status::kSuccess ? Gemm{}(arguments, nullptr, stream) : status;
}

constexpr std::array kernels{run<GemmShape<128, 128, 64>, 5>, run<GemmShape<128, 256, 64>, 3>,
                             run<GemmShape<128, 256, 128>, 3>};

}  // namespace peer

int cutlass_int8_kernels() { return int(peer::kernels.size()); }

const char* cutlass_int8_gemm(int kernel, const peer::Operands* operands, int /*processors*/,
                              cudaStream_t stream) {
  const cutlass::Status status = peer::kernels.at(kernel)(*operands, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
