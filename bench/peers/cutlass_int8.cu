// A W8A8 GEMM as CUTLASS's CollectiveBuilder makes it for Hopper, for bench/dense.py to load.

#include <array>
#include <cstdint>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "operands.hpp"

namespace peer {

using cute::_0, cute::_1, cute::_2, cute::_64, cute::_128, cute::_256, cute::Shape, cute::Stride;
using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;
namespace fusion = cutlass::epilogue::fusion;

template <class Result>
using Multiply = fusion::Sm90Compute<cutlass::multiplies, Result, float,
                                     cutlass::FloatRoundStyle::round_to_nearest>;

template <class Tile, class Cluster>
cutlass::Status run(const Operands& x, int processors, cudaStream_t stream) {
  using TokenScale = fusion::Sm90ColBroadcast<0, Tile, float, float, Stride<_1, _0, _0>, 1>;
  using ChannelScale = fusion::Sm90RowBroadcast<0, Tile, float, float, Stride<_0, _1, _0>>;
  using Scaling =
      fusion::Sm90EVT<Multiply<cutlass::bfloat16_t>, TokenScale,
                      fusion::Sm90EVT<Multiply<float>, ChannelScale, fusion::Sm90AccFetch>>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, std::int32_t, float, void, RowMajor, 8,
      cutlass::bfloat16_t, RowMajor, 8, cutlass::epilogue::TmaWarpSpecialized,
      Scaling>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(
      sizeof(typename Epilogue::SharedStorage))>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, std::int8_t, RowMajor, 16, std::int8_t,
      ColumnMajor, 16, std::int32_t, Tile, Cluster, Stages,
      cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  const auto rows_of = [](std::int64_t length) {
    return cute::make_stride(length, _1{}, std::int64_t{0});
  };
  const typename Scaling::Arguments scaling{{x.token_scales}, {{x.channel_scales}, {}, {}}, {}};
  const typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                           {x.m, x.n, x.k, 1},
                                           {x.a, rows_of(x.k), x.b, rows_of(x.k)},
                                           {scaling, nullptr, rows_of(x.n), x.d, rows_of(x.n)},
                                           {.sm_count = processors}};
  const cutlass::Status status = Gemm::can_implement(arguments);
  return status == cutlass::Status::kSuccess ? Gemm{}.run(arguments, nullptr, stream) : status;
}

constexpr std::array kernels{run<Shape<_64, _64, _256>, Shape<_1, _1, _1>>,
                             run<Shape<_64, _128, _128>, Shape<_1, _2, _1>>,
                             run<Shape<_128, _128, _128>, Shape<_2, _1, _1>>};

}  // namespace peer

int cutlass_int8_kernels() { return int(peer::kernels.size()); }

const char* cutlass_int8_gemm(int kernel, const peer::Operands* operands, int processors,
                              cudaStream_t stream) {
  const cutlass::Status status = peer::kernels.at(kernel)(*operands, processors, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
