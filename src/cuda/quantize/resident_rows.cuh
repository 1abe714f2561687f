// A quantizer inside a GEMM's launch, which leaves the codes of a few rows in shared memory. It is
// made of the separate quantizer's parts, so the codes are the same.
#pragma once

#include "cuda/common/decoder.cuh"
#include "cuda/common/mma_sync.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/quantize/resident_rows.hpp"

namespace quantgemm::cuda {

/// The warps that quantize, whose count is a multiple of the row slots, and what they need.
struct ResidentRowTask {
  int origin;  ///< The shared memory address of the `ResidentRowLayout`.
  int warp;
  int warp_count;
  unsigned lane;
  int first_slab;  ///< Only these are written.
  int end_slab;
};

/// `math` is the stored type: the elements' own, or bf16 for their values.
template <Type input, Type element, Type math, bool has_block_scales>
class ResidentRowQuantizer {
 public:
  /// Performs the PDL wait. `synchronize` is a barrier of the task's warps, of which the caller
  /// adds one afterwards.
  __device__ __forceinline__ static void run(const ResidentRowParams& params,
                                             const ResidentRowTask& task, const auto& synchronize) {
    const ResidentRowLayout& layout = params.layout;
    const int slot_mask = (1 << layout.log2_row_slots) - 1;
    const int slot = task.warp & slot_mask;
    const int row = min(slot, layout.rows - 1);
    const int chunk_step = (task.warp_count >> layout.log2_row_slots) * warp_size;
    const int batch_step = batch_chunks * chunk_step;
    const int own_chunk = (task.warp >> layout.log2_row_slots) * warp_size + task.lane;
    const int first_chunk = task.first_slab * slab_chunks / batch_step * batch_step + own_chunk;
    const int end_chunk = slot == row ? task.end_slab * slab_chunks : 0;
    const FloatRow<input> values(params.values.get_address(0, row), params.k);
    wait_grid_dependency();

    // The task's first batch is loaded last, so that it is still in registers when it is quantized.
    Batch batch;
    uint32_t amax = 0;
    if constexpr (!has_block_scales) {
#pragma unroll 1
      for (int chunk = own_chunk; chunk < layout.slabs * slab_chunks; chunk += batch_step) {
        if (chunk == first_chunk) continue;
        values.template load<true>(batch, chunk, chunk_step);
        amax = max(amax, find_amax(batch));
      }
    }
    values.template load<true>(batch, first_chunk, chunk_step);
    const float global = params.global_scale.value_or(0, row, 1.F);
    const float gain =
        params.global_scale ? get_gain({.global_divides = params.global_divides}, global) : 1;
    float scale = params.static_scales.value_or(0, row, 1.F);
    if constexpr (!has_block_scales) {
      amax = reduce_warp_max(max(amax, find_amax(batch)));
      if (task.lane == 0) shared_at<uint32_t>(task.origin + 4 * task.warp) = amax;
      synchronize();
      const bool is_own_row = task.lane < task.warp_count && (task.lane & slot_mask) == row;
      amax = reduce_warp_max(is_own_row ? shared_at<uint32_t>(task.origin + 4 * task.lane) : 0);
      if (!params.static_scales)
        scale = bits_to_float(choose_scale({element, Type::f32}, amax, gain));
    }
    const Scaler row_scaler(scale, gain);

#pragma unroll 1
    for (int first = first_chunk; first < end_chunk; first += batch_step) {
      if (first != first_chunk) values.template load<true>(batch, first, chunk_step);
#pragma unroll
      for (int i = 0; i < batch_chunks; ++i) {
        const int chunk = first + i * chunk_step;
        const int slab = unsigned(chunk) / slab_chunks;
        if (slab < task.first_slab || slab >= task.end_slab) continue;
        const Scaler scaler =
            has_block_scales ? scale_block(layout, task, row, slab, batch[i], gain) : row_scaler;
        store_values(task.origin + layout.values_offset + slab * layout.slab_bytes, row,
                     unsigned(chunk) % slab_chunks, batch[i], scaler);
      }
    }
    if (task.warp != row || task.lane != 0) return;
    scale = propagate_nan(scale, amax);
    if (params.global_scale) scale = params.global_divides ? scale / global : scale * global;
    shared_at<float>(task.origin + layout.token_scales_offset + 4 * row) = scale;
  }

 private:
  static constexpr int slab_chunks = resident_slab_k / chunk_length;
  static constexpr int batch_chunks = 4;
  using Chunk = FloatVector<input>[2];
  using Batch = Chunk[batch_chunks];

  __device__ __forceinline__ static uint32_t find_amax(const Chunk& chunk) {
    return max(chunk[0].get_amax_bits(), chunk[1].get_amax_bits());
  }

  __device__ __forceinline__ static uint32_t find_amax(const Batch& batch) {
    uint32_t amax = 0;
#pragma unroll
    for (const Chunk& chunk : batch) amax = max(amax, find_amax(chunk));
    return amax;
  }

  /// Called by the lanes that hold the slab. It also stores the scale.
  __device__ __forceinline__ static Scaler scale_block(const ResidentRowLayout& layout,
                                                       const ResidentRowTask& task, int row,
                                                       int slab, const Chunk& chunk, float gain) {
    const uint32_t slab_lanes = ((1U << slab_chunks) - 1) << task.lane / slab_chunks * slab_chunks;
    const uint32_t code =
        choose_scale({element, Type::f32},
                     reduce_lane_group_max(find_amax(chunk), slab_chunks, slab_lanes), gain);
    if (task.lane % slab_chunks == 0)
      shared_at<uint32_t>(task.origin + layout.get_block_scales_offset() +
                          4 * (slab * layout.rows + row)) = code;
    return {bits_to_float(code), gain};
  }

  /// A row's 16-byte vectors are swizzled as in a pipeline stage.
  __device__ __forceinline__ static void store_values(int slab_address, int row, int chunk_index,
                                                      const Chunk& chunk, const Scaler& scaler) {
    const int row_address = slab_address + row * resident_slab_k * info(math).bits / 8;
    if constexpr (math == element) {
      store_chunk<element, false>(&shared_at(row_address), chunk_index ^ row, chunk, scaler);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto get_pair = [&](int i) {
          const uint32_t codes = encode_pair<element>(scaler.divide(chunk[half][2 * i]),
                                                      scaler.divide(chunk[half][2 * i + 1]));
          return scaler.usable() ? widen_pair<element, math>(codes) : 0;
        };
        shared_at<uint4>(row_address + 16 * ((2 * chunk_index + half) ^ row)) = {
            get_pair(0), get_pair(1), get_pair(2), get_pair(3)};
      }
    }
  }
};

/// `ResidentRowQuantizer::run` for the input type of `params`.
template <Type element, Type math, bool has_block_scales = false>
__device__ __forceinline__ void quantize_resident_rows(const ResidentRowParams& params,
                                                       const ResidentRowTask& task,
                                                       const auto& synchronize) {
  params.input == Type::f16
      ? ResidentRowQuantizer<Type::f16, element, math, has_block_scales>::run(params, task,
                                                                              synchronize)
      : ResidentRowQuantizer<Type::bf16, element, math, has_block_scales>::run(params, task,
                                                                               synchronize);
}

}  // namespace quantgemm::cuda
