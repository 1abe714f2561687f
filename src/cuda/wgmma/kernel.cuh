// The Hopper kernel: a producer warpgroup loads through TMA, and consumer warpgroups run the
// mainloop and the epilogue.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "cuda/wgmma/epilogue_buffered.cuh"
#include "cuda/wgmma/epilogue_staged.cuh"
#include "cuda/wgmma/instances.hpp"
#include "cuda/wgmma/mainloop_decoding_bytes.cuh"
#include "cuda/wgmma/mainloop_outliers.cuh"
#include "cuda/wgmma/producer.cuh"

namespace quantgemm::cuda::wgmma {

template <Config c>
__device__ __forceinline__ void run_consumer(SharedStorage<c>& shared, const Params& params,
                                             int warpgroup) {
  Consumer<c> consumer(shared, params, warpgroup);
  TileIterator tiles(shared, params);
  tiles.reload_count();
  if constexpr (c.fuses_prologue) {
    quantize_rows(shared, params);
  } else {
    wait_grid_dependency();
  }
  Tile tile;
  // Reloading the count after each tile frees a register during the mainloop.
  for (; tiles.next(tile); tiles.reload_count()) {
    Accumulators<c> accumulators;
    if constexpr (c.decodes_to_bytes()) {
      run_byte_decoding_mainloop(accumulators, consumer, tile, params);
    } else if constexpr (c.decodes()) {
      run_decoding_mainloop(accumulators, consumer, tile, params);
    } else if constexpr (c.outliers) {
      run_outlier_mainloop(accumulators, consumer, shared, tiles.phase(), tile, params);
    } else if constexpr (c.promotes()) {
      run_promoting_mainloop(accumulators, consumer, tile, params);
    } else {
      run_plain_mainloop(accumulators, consumer, tile, [](int /*step*/) {});
    }
    const ThreadCoordinates<c> coordinates = consumer.make_opaque_copy();
    shared.terms_full.wait(tiles.phase());
    if (!c.can_stage_output() || params.store_path == StorePath::buffered)
      return run_buffered_epilogue(accumulators, coordinates, shared, tile, params);
    if constexpr (c.can_stage_output())
      run_staged_epilogue(accumulators, coordinates, shared, tiles.phase(), tile, params);
  }
}

/// nvcc cannot launch a kernel whose template argument is a struct, hence the list and the index.
template <class List, int index>
__global__ __maxnreg__(List::configs[index].launch_registers()) void gemm(
    const __grid_constant__ Params params) {
  constexpr Config c = List::configs[index];
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedStorage<c>*>(memory);
  // The shuffle tells the compiler that `warp` is warp-uniform.
  const int warp = __shfl_sync(~0U, threadIdx.x / warp_size, 0);
  const bool splits_k = params.scheduler.schedule().split_k > 1;
  const bool multicasts = params.scheduler.multicast_size() > 1;

  if (cute::elect_one_sync()) {
    if (warp < 2 && params.weight_boxes.rows[1 - warp] != 0)
      cute::prefetch_tma_descriptor(&params.weights[1 - warp]);
    if (warp >= 4 && warp < 4 + max_token_parts && params.token_boxes.rows[warp - 4] != 0)
      cute::prefetch_tma_descriptor(&params.activations[warp - 4]);
    if (warp == 3 && params.tma_stores) cute::prefetch_tma_descriptor(&params.output);
    if (warp == 2 && c.outliers) cute::prefetch_tma_descriptor(params.outlier_values);
    if (warp == 2 && c.decoder.has_integer_groups()) {
      cute::prefetch_tma_descriptor(&params.group_maps.scales);
      if (params.group_layout.zero_point_offset != 0)
        cute::prefetch_tma_descriptor(&params.group_maps.zero_points);
    }
    shared.initialize_barriers(params, warp);
  }
  __syncthreads();
  if (multicasts) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp >= c.consumers() / warp_size) {
    if constexpr (c.reallocates_registers())
      cutlass::arch::warpgroup_reg_dealloc<c.producer_registers()>();
    run_producer(shared, params, warp % 4);
    // All threads take part in the cluster barriers before and after the split-K reduction.
    if (splits_k && !TileIterator(shared, params).is_done()) {
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  } else {
    if constexpr (c.reallocates_registers())
      cutlass::arch::warpgroup_reg_alloc<c.consumer_registers()>();
    run_consumer(shared, params, warp / 4);
  }
}

template <class List, int index = 0>
void add_instances(std::vector<Instance>& instances) {
  instances.push_back({List::configs[index], gemm<List, index>});
  if constexpr (index + 1 < List::configs.size()) add_instances<List, index + 1>(instances);
}

}  // namespace quantgemm::cuda::wgmma
