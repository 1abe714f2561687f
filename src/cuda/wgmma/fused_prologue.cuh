// Quantizes a few rows inside the GEMM. The consumers do so, since they are idle until the first
// stage is full, and a producer warp then fills the stages in place of TMA. A CTA has one tile.
#pragma once

#include "cuda/quantize/resident_rows.cuh"
#include "cuda/wgmma/loaders.cuh"

namespace quantgemm::cuda::wgmma {

/// Run by all consumers in place of the PDL wait.
template <Config c>
__device__ __forceinline__ void quantize_rows(SharedStorage<c>& shared, const Params& params) {
  static_assert(c.swapped && !c.can_stage_output() && !c.decodes());
  constexpr int slabs = c.tile_k / resident_slab_k;
  const Tile range = params.scheduler.get_k_range(cute::block_rank_in_cluster());
  const ResidentRowTask task{shared.get_resident_rows_address(params),
                             int(threadIdx.x / warp_size),
                             c.consumers() / warp_size,
                             threadIdx.x % warp_size,
                             range.first_step * slabs,
                             (range.first_step + range.steps) * slabs};
  const auto synchronize = [] { ThreadCoordinates<c>::sync_consumers(); };
  if (c.takes_fp32_block_scales() && params.block_scales) {
    quantize_resident_rows<c.mma, c.mma, c.takes_fp32_block_scales()>(params.resident_rows, task,
                                                                      synchronize);
  } else {
    quantize_resident_rows<c.mma, c.mma>(params.resident_rows, task, synchronize);
  }
  shared.rows_quantized.arrive();
}

/// Run by the warp that loads the epilogue's terms.
template <Config c>
__device__ __forceinline__ void copy_token_scales(SharedStorage<c>& shared, const Params& params) {
  const int lane = threadIdx.x % warp_size;
  shared.rows_quantized.wait(0);
  if (lane >= params.resident_rows.layout.rows) return;
  shared.terms.token_scale[lane] = shared_at<float>(
      shared.get_resident_rows_address(params) + ResidentRowLayout::token_scales_offset + 4 * lane);
}

/// Run by one warp, which also copies the FP32 block scales of the weights.
template <Config c>
__device__ void run_resident_row_warp(SharedStorage<c>& shared, const Params& params) {
  constexpr int slabs = c.tile_k / promotion_k;
  const bool has_block_scales = c.takes_fp32_block_scales() && params.block_scales;
  Tile tile;
  if (!TileIterator(shared, params).next(tile)) return;
  ScaleCopier<c.rows()> weight_scales;
  if (has_block_scales) {
    weight_scales = {params.op.b, tile, tile.channel, tile.first_step * slabs,
                     [](int i) { return i; }};
    weight_scales.prefetch();
  }
  const ResidentRowLayout layout = params.resident_rows.layout;
  const int lane = threadIdx.x % warp_size;
  const int origin = shared.get_resident_rows_address(params);
  PipelineState<c> stage(shared, params);
  wait_grid_dependency();
  if (cute::elect_one_sync()) shared.previous_kernel_done.arrive();
#pragma unroll 1
  for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, stage.advance()) {
    stage.wait_empty();
    if (has_block_scales) {
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        weight_scales.copy(get_scale_target(stage, slab));
        weight_scales.advance(has_next_slab<c>(params, step, slab));
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<std::uint64_t*>(&stage.full_barrier()));
    }
    if (step == tile.first_step) shared.rows_quantized.wait(0);
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      const int index = step * slabs + slab;
      if (16 * lane < layout.slab_bytes) {
        reinterpret_cast<uint4*>(stage.activations() +
                                 slab * c.activation_layout().slab_bytes())[lane] =
            shared_at<uint4>(origin + layout.values_offset + index * layout.slab_bytes + 16 * lane);
      }
      if (has_block_scales && lane < layout.rows) {
        shared_at<float>(get_scale_target(stage, slab) + 4 * c.rows()) = shared_at<float>(
            origin + layout.get_block_scales_offset() + 4 * (index * layout.rows + lane));
      }
    }
    // The tensor cores read the codes through the async proxy.
    cutlass::arch::fence_view_async_shared();
    stage.full_barrier().arrive();
  }
  if (has_block_scales) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace quantgemm::cuda::wgmma
