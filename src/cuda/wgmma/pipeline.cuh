// A CTA's shared memory, and the pipeline of stages from the producer warps to the consumers.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cute/arch/cluster_sm90.hpp>

#include "cuda/epilogue/smem_epilogue.cuh"
#include "cuda/wgmma/instructions.cuh"
#include "cuda/wgmma/params.hpp"

namespace quantgemm::cuda::wgmma {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

/// Shared memory addresses are kept as 32-bit numbers, so that they fit in uniform registers.
template <class T = char>
__device__ __forceinline__ T* to_generic_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// How many tiles of a grouped GEMM are listed at a time.
inline constexpr int tile_batch_size = 16;

template <Config c>
struct SharedStorage {
  Barrier full[max_stages];
  Barrier empty[max_stages];
  Barrier terms_full;  ///< Also signals that the previous tile has left the staging buffer.
  Barrier staged[c.row_blocks * c.store_chunks()];
  Barrier first_round_stored[c.row_blocks];  ///< See `Config::chunks_per_round`.
  Barrier previous_kernel_done;
  Barrier tiles_listed;
  Barrier rows_quantized;  ///< Of a fused prologue.
  int tile_count;
  int4 tiles[2 * tile_batch_size];  ///< The batch, token, channel and token end of each.
  TileTerms<c.tokens(), c.channels()> terms;

  __device__ char* get_stages() {
    static_assert(sizeof(SharedStorage) <= c.header_bytes());
    return reinterpret_cast<char*>(this) + c.header_bytes();
  }

  __device__ int get_resident_rows_address(const Params& params) {
    return int(cute::cast_smem_ptr_to_uint(get_stages())) + params.resident_rows_offset;
  }

  /// The box of the staging buffer that holds `column` of the row block at `first_row`.
  __device__ char* get_store_box(const Params& params, StagingLayout staging, int first_row,
                                 int column) {
    const int first_column = column / c.store_box_columns() * c.store_box_columns();
    constexpr unsigned round_columns = 64 * c.chunks_per_round();
    return get_stages() + params.staging_offset +
           (c.can_stage_any_output() && staging.is_wide()
                ? 4 * (first_row * round_columns + first_column % round_columns * block_rows)
                : 2 * (first_row * c.columns + first_column * block_rows));
  }

  /// One thread of each warp calls it, since the lanes of a warp would be serialized.
  __device__ void initialize_barriers(const Params& params, int warp) {
    const bool copies_scales = c.takes_fp32_block_scales() && params.block_scales;
    constexpr int activation_arrivals = c.fuses_prologue ? warp_size : 1;
    constexpr int consumer_warps = c.consumers() / warp_size;
    constexpr int local_arrivals = c.releases_by_lane() ? warp_size : 1;
    if (warp < max_stages / 2) {
#pragma unroll
      for (int stage = 2 * warp; stage < 2 * warp + 2; ++stage) {
        full[stage].init(1 + activation_arrivals + (copies_scales ? warp_size : 0));
        empty[stage].init(consumer_warps / c.slices *
                          (local_arrivals + params.scheduler.multicast_size() - 1));
      }
    }
    if (warp == 0) {
      terms_full.init(2 * warp_size);
      previous_kernel_done.init(1);
      tiles_listed.init(warp_size);
      if (c.fuses_prologue) rows_quantized.init(c.consumers());
#pragma unroll
      for (Barrier& barrier : staged) barrier.init(c.consumers());
    }
    if (warp == 1 && c.can_stage_any_output()) {
#pragma unroll
      for (Barrier& barrier : first_round_stored) barrier.init(warp_size);
    }
    cutlass::arch::fence_barrier_init();
  }
};

/// A role's current stage and phase. Addresses are incremented rather than computed, since a chain
/// of uniform instructions is slow enough to stall the tensor cores.
template <Config c>
class PipelineState {
 public:
  __device__ PipelineState(SharedStorage<c>& shared, const Params& params)
      : count_(params.scheduler.schedule().stages),
        scale_bytes_(c.decoder.has_integer_groups() ? params.group_layout.stage_bytes
                                                    : c.stage_scale_bytes()),
        full_(cute::cast_smem_ptr_to_uint(shared.full)),
        data_(cute::cast_smem_ptr_to_uint(shared.get_stages())),
        scales_(data_ + count_ * c.stage_bytes()),
        descriptor_(Descriptor::from_address(data_)) {}

  __device__ void advance(int stages = 1) {
    const bool wraps = index_ + stages >= count_;
    const int delta = wraps ? stages - count_ : stages;
    index_ += delta;
    full_ += delta * int(sizeof(Barrier));
    data_ += delta * c.stage_bytes();
    scales_ += delta * scale_bytes_;
    descriptor_ = {descriptor_.low + delta * (c.stage_bytes() >> 4)};
    phase_ ^= wraps;
  }

  __device__ int index() const { return index_; }
  __device__ Barrier& full_barrier() const { return *to_generic_pointer<Barrier>(full_); }
  __device__ void wait_full() const { wait_phase(full_, phase_); }
  __device__ void wait_empty() const { wait_phase(get_empty_address(), phase_ ^ 1); }

  /// `wait_empty` before a TMA load of weights. See `Consumer::fence_stage_accesses`.
  __device__ void wait_weights_empty() const {
    if constexpr (!c.loads_weights_to_registers()) return wait_empty();
    asm volatile(
        "{ .reg .pred done; again: "
        "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; "
        "fence.acquire.sync_restrict::shared::cluster.cluster; "
        "fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster; "
        "fence.proxy.async.shared::cta; }" ::"r"(get_empty_address()),
        "r"(phase_ ^ 1)
        : "memory");
  }

  __device__ char* weights() const { return to_generic_pointer(data_); }
  __device__ char* activations() const {
    return to_generic_pointer(data_ + c.weight_layout().bytes());
  }
  __device__ char* scales() const { return to_generic_pointer(scales_); }
  __device__ Descriptor row_operand() const {
    return descriptor_ + (c.swapped ? 0 : c.weight_layout().bytes());
  }
  __device__ Descriptor column_operand() const {
    return descriptor_ + (c.swapped ? c.weight_layout().bytes() : 0);
  }

 private:
  __device__ uint32_t get_empty_address() const { return full_ + max_stages * sizeof(Barrier); }

  /// Without the suspend-time hint of CUTLASS's wait, which makes a warp sleep between attempts.
  __device__ static void wait_phase(uint32_t barrier, uint32_t phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done "
        "bra again; }" ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  int count_;
  int scale_bytes_;
  int index_ = 0;
  uint32_t phase_ = 0;
  uint32_t full_;
  uint32_t data_;
  uint32_t scales_;
  Descriptor descriptor_;
};

/// A consumer thread's coordinates in the tile.
template <Config c>
struct ThreadCoordinates {
  unsigned thread;
  int warpgroup;

  __device__ int lane() const { return thread % warp_size; }
  __device__ int slice() const { return warpgroup % c.slices; }
  /// The first of a row block's rows, and of this warp's 16 among them.
  __device__ int get_block_row(int block) const {
    return (warpgroup / c.slices * c.row_blocks + block) * block_rows;
  }
  __device__ int get_warp_row(int block) const {
    return get_block_row(block) + thread / warp_size % 4 * 16;
  }
  /// The row and column of accumulator `i` of a row block.
  __device__ int get_row(int block, int i) const {
    return get_warp_row(block) + lane() / 4 + i / 2 % 2 * 8;
  }
  __device__ int get_column(int i) const { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

  /// The compiler cannot hoist addresses that derive from this copy above the mainloop, where it
  /// would have no registers for them.
  __device__ ThreadCoordinates make_opaque_copy() const {
    return {unsigned(prevent_rematerialization(thread)), warpgroup};
  }

  __device__ static void sync_consumers() { cutlass::arch::NamedBarrier::sync(c.consumers(), 0); }
  __device__ void sync_warpgroup() const {
    cutlass::arch::NamedBarrier::sync(warpgroup_threads, 1 + warpgroup);
  }
};

/// A consumer thread's coordinates and pipeline state.
template <Config c>
struct Consumer : ThreadCoordinates<c> {
  using ThreadCoordinates<c>::lane, ThreadCoordinates<c>::warpgroup;

  PipelineState<c> stage;

  uint32_t local_empty;
  bool multicasts_weights;
  int remote_empty;  ///< The barriers of the CTA that this lane signals, or 0 if it signals none.

  __device__ Consumer(SharedStorage<c>& shared, const Params& params, int warpgroup)
      : ThreadCoordinates<c>{threadIdx.x, warpgroup},
        stage(shared, params),
        local_empty(prevent_rematerialization(cute::cast_smem_ptr_to_uint(shared.empty))) {
    multicasts_weights = params.scheduler.schedule().cluster_m > 1;
    const int multicast_size = params.scheduler.multicast_size();
    const int rank = cute::block_rank_in_cluster();
    const int peer = (rank & -multicast_size) + lane();
    const bool signals = lane() < multicast_size && !(c.releases_by_lane() && peer == rank);
    remote_empty = prevent_rematerialization(signals ? cute::set_block_rank(local_empty, peer) : 0);
  }

  /// An mbarrier alone does not order a generic-proxy access to a stage before TMA's next write, in
  /// the async proxy: a proxy fence must lie between them. For the CTA's own loads, the weight warp
  /// has it, where it costs the mainloop nothing. A peer's multicast needs this release, between
  /// the thread's last access and `release_stage`.
  __device__ void fence_stage_accesses() const {
    if (!multicasts_weights) return;
    asm volatile("fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster;" ::
                     : "memory");
  }

  /// Tells every CTA that loads into this CTA's stage that this warp has finished reading it. Reads
  /// by wgmma need no fence: they are in the async proxy, and complete at `warpgroup_wait`.
  __device__ void release_stage(int stage_index, bool enabled = true) const {
    __syncwarp();
    // Predicated rather than branched, which keeps the mainloop in uniform registers.
    if constexpr (c.releases_by_lane()) {
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
              "r"(local_empty + stage_index * int(sizeof(Barrier))),
          "r"(int(enabled))
          : "memory");
    }
    const uint32_t barrier = remote_empty + stage_index * int(sizeof(Barrier));
    if constexpr (c.loads_weights_to_registers()) {
      // Only peers get this arrival. After `fence_stage_accesses`, it is a release to the cluster.
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p "
          "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
          "r"(enabled ? remote_empty : 0)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; "
          "}" ::"r"(barrier),
          "r"(enabled ? remote_empty : 0)
          : "memory");
    }
  }
};

template <Config c>
using Accumulator = std::conditional_t<c.has_integer_accumulators(), std::int32_t, float>;

template <Config c, class T = Accumulator<c>>
using Accumulators = T[c.row_blocks][c.columns / 2];

/// The stages of outlier columns that follow a tile's integer stages. If all columns are listed,
/// the split-K CTAs take them round-robin; otherwise each adds the columns in its own range of K.
template <Config c>
struct OutlierSteps {
  static constexpr int tile_k = c.tile_k / 2;

  int count;
  bool all;
  int first;
  int stride;
  int end;

  __device__ OutlierSteps(const Params& params, const Tile& tile, int count)
      : count(count),
        all(count >= int(params.op.b.values.columns)),
        first(all ? tile.split : 0),
        stride(all ? params.scheduler.schedule().split_k : 1),
        end(ceil_div(count, tile_k)) {}
};

}  // namespace quantgemm::cuda::wgmma
