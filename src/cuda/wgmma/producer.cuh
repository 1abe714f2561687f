// The producer warpgroup's four warps: weights, activations, the epilogue's terms, and stores.
#pragma once

#include "cuda/wgmma/fused_prologue.cuh"
#include "cuda/wgmma/store.cuh"

namespace quantgemm::cuda::wgmma {

/// A CTA's coordinates in its cluster, whose extents are 1 or 2.
struct ClusterCoordinates {
  int rank = cute::block_rank_in_cluster();
  int along_m;
  int along_n;

  __device__ explicit ClusterCoordinates(const Schedule& schedule)
      : along_m(rank & (schedule.cluster_m - 1)),
        along_n(rank >> (schedule.cluster_m - 1) & (schedule.cluster_n - 1)) {}
};

/// Run by one thread. With PDL, it loads prepared weights before `griddepcontrol.wait`.
template <Config c>
__device__ void run_weight_warp(SharedStorage<c>& shared, const Params& params) {
  using Hint = cute::TMA::CacheHintSm90;
  const Schedule& schedule = params.scheduler.schedule();
  const ClusterCoordinates cluster(schedule);
  OperandLoader<c.weight_layout()> loader{
      params.pacing.evict_first ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL, schedule.cluster_m,
      cluster.along_m, std::uint16_t(3 << (cluster.rank - cluster.along_m))};
  PipelineState<c> stage(shared, params);
  bool early = params.early_weights;
  bool waited = false;
  uint32_t deadline = clock();
  Tile tile;
  for (TileIterator tiles(shared, params); tiles.next(tile);) {
    const WeightScaleLoader<c> scales(params, tile);
    loader.select_map(params.weights, params.weight_boxes, params.channels - tile.channel);
    const bool last = tiles.is_done();
    if (!waited && !params.early_weights) wait_grid_dependency();
#pragma unroll 1
    for (int i = 0; i < tile.steps; ++i, stage.advance()) {
      // Early loads are paced to the memory bandwidth. One burst would fill the DRAM queues, and
      // the last accesses of the previous kernel would wait behind them for microseconds.
      while (early && int(clock() - deadline) < 0) {
        __nanosleep(40);
        early = !shared.previous_kernel_done.test_wait(0);
      }
      deadline += params.pacing.early_interval;
      stage.wait_weights_empty();
      if (last && tile.steps - i <= params.pacing.trigger_lead) launch_dependent_grids();
      const int bytes = loader.load(stage.weights(), stage.full_barrier(),
                                    params.batched_weights ? tile.batch : 0, tile.channel,
                                    (tile.first_step + i) * c.weight_layout().row_bytes);
      stage.full_barrier().arrive_and_expect_tx(bytes + scales.load(stage, tile.first_step + i));
    }
    if constexpr (c.outliers) {
      if (!waited) wait_grid_dependency();
      const OutlierSteps<c> steps(params, tile, *params.outliers.count);
#pragma unroll 1
      for (int step = steps.first; step < steps.end; step += steps.stride, stage.advance()) {
        stage.wait_weights_empty();
        stage.full_barrier().arrive_and_expect_tx(
            steps.all ? loader.load(stage.weights(), stage.full_barrier(), 0, tile.channel,
                                    step * steps.tile_k, 1)
                      : 0);
      }
    }
    waited = true;
  }
  // A CTA must not exit while a peer's arrival on one of its barriers is pending.
  if (params.scheduler.multicast_size() == 1) return;
#pragma unroll 1
  for (int i = 0; i < schedule.stages; ++i, stage.advance()) stage.wait_empty();
}

/// Run by one warp, which also copies the FP32 block scales of both operands.
template <Config c>
__device__ void run_activation_warp(SharedStorage<c>& shared, const Params& params) {
  const Operands& op = params.op;
  const Schedule& schedule = params.scheduler.schedule();
  const ClusterCoordinates cluster(schedule);
  OperandLoader<c.activation_layout()> loader{
      cute::TMA::CacheHintSm90::EVICT_NORMAL, schedule.cluster_n, cluster.along_n,
      std::uint16_t((1 | 1 << schedule.cluster_m)
                    << (cluster.rank - cluster.along_n * schedule.cluster_m))};
  const bool copies_scales = c.takes_fp32_block_scales() && params.block_scales;
  PipelineState<c> stage(shared, params);
  const bool coarse = params.coarse_scales;
  bool waited = false;
  Tile tile;
  for (TileIterator tiles(shared, params); tiles.next(tile);) {
    ScaleCopier<c.rows()> rows;
    ScaleCopier<c.columns> columns;
    constexpr int slabs = c.tile_k / promotion_k;
    if (copies_scales) {
      rows = {c.swapped ? op.b : op.a, tile, c.swapped ? tile.channel : tile.token,
              tile.first_step * slabs, [](int i) { return i; }};
      columns = {c.swapped ? op.a : op.b, tile, c.swapped ? tile.token : tile.channel,
                 tile.first_step * slabs,
                 [&](int i) { return coarse ? Config(c).get_coarse_column(i) : i; }};
      c.swapped ? rows.prefetch() : columns.prefetch();
    }
    const int batch = params.batched_activations ? tile.batch : 0;
    loader.select_map(params.activations, params.token_boxes, tile.token_end - tile.token);
    if (!waited) {
      wait_grid_dependency();
      if (cute::elect_one_sync()) shared.previous_kernel_done.arrive();
      waited = true;
    }
    const int count = c.outliers ? *params.outliers.count : 0;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step, stage.advance()) {
      stage.wait_empty();
      if (cute::elect_one_sync()) {
        stage.full_barrier().arrive_and_expect_tx(
            loader.load(stage.activations(), stage.full_barrier(), batch, tile.token,
                        step * c.activation_layout().row_bytes));
      }
      if constexpr (c.takes_fp32_block_scales()) {
        if (!copies_scales) continue;
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab) {
          const uint32_t target = get_scale_target(stage, slab);
          rows.copy(target);
          coarse ? columns.template copy<1>(target + c.rows() * 4)
                 : columns.copy(target + c.rows() * 4);
          const bool has_next = has_next_slab<c>(params, step, slab);
          rows.advance(has_next);
          columns.advance(has_next);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(
            reinterpret_cast<std::uint64_t*>(&stage.full_barrier()));
      }
    }
    if constexpr (c.outliers) {
      loader.select_map(params.outlier_values, params.token_boxes, tile.token_end - tile.token);
      const OutlierSteps<c> steps(params, tile, count);
#pragma unroll 1
      for (int step = steps.first; step < steps.end; step += steps.stride, stage.advance()) {
        stage.wait_empty();
        if (!cute::elect_one_sync()) continue;
        stage.full_barrier().arrive_and_expect_tx(
            loader.load(stage.activations(), stage.full_barrier(), 0, tile.token, step * c.tile_k));
      }
    }
  }
  if (copies_scales) asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Run by one warp, which also lists the tiles.
template <Config c>
__device__ void run_terms_warp(SharedStorage<c>& shared, const Params& params) {
  const int lane = threadIdx.x % warp_size;
  const TileLister lister(shared, params);
  if (is_grouped<c>(params)) lister.list_first_tiles();
  Tile tile;
  TileIterator tiles(shared, params);
  if (!tiles.next(tile)) return;
  shared.terms.prefetch(params.terms, params.op, tile, lane);
  while (true) {
    const TileOutput output = shared.terms.describe_output(params.op, tile);
    if (lane == 0) shared.terms.output = output;
    if (tiles.index() == 0) wait_grid_dependency();
    shared.terms.template load<warp_size>(params.terms, tile, output.tokens, output.channels,
                                          c.outliers, lane);
    if constexpr (c.fuses_prologue) {
      __syncwarp();
      copy_token_scales(shared, params);
    }
    shared.terms_full.arrive();
    if (is_grouped<c>(params) && tiles.index() > 0) lister.refill_after_tile(tiles.index() - 1);
    if (!tiles.next(tile)) return;
    // A DRAM access queues behind all pipelines' loads, for longer than a short tile takes.
    shared.terms.prefetch(params.terms, params.op, tile, lane);
    shared.staged[c.row_blocks * c.store_chunks() - 1].wait(tiles.phase() ^ 1);
  }
}

template <Config c>
__device__ void run_producer(SharedStorage<c>& shared, const Params& params, int warp) {
  if (warp == 0) {
    if (cute::elect_one_sync()) run_weight_warp(shared, params);
  } else if (warp == 1) {
    if constexpr (c.fuses_prologue) {
      run_resident_row_warp(shared, params);
    } else {
      run_activation_warp(shared, params);
    }
  } else if (warp == 2) {
    run_terms_warp(shared, params);
  } else {
    run_store_warp(shared, params);
  }
  __syncwarp();
}

}  // namespace quantgemm::cuda::wgmma
