// The producer warps' copies of operands and scales from global memory into a pipeline stage.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/wgmma/tile_iterator.cuh"

namespace quantgemm::cuda::wgmma {

/// Loads this CTA's part of an operand's rows, and multicasts it to the CTAs that need the same.
template <OperandLayout layout>
struct OperandLoader {
  cute::TMA::CacheHintSm90 hint;
  int multicast_size;
  int multicast_rank;
  std::uint16_t mask;
  const CUtensorMap* map = nullptr;
  int rows = 0;

  /// Selects the box for a tile. The stage keeps stale data past `required_rows`, which affects
  /// only outputs that are not stored.
  template <int count>
  __device__ void select_map(const CUtensorMap* maps, const BoxHeights<count>& heights,
                             int required_rows) {
    const int entry = heights.find_entry(required_rows);
    map = &maps[entry];
    rows = required_rows > 0 ? heights.rows[entry] : 0;
  }

  /// Returns the bytes that the stage gets from all multicasting CTAs.
  __device__ int load(char* stage, Barrier& full, int batch, int row, int first_byte,
                      int slabs = layout.slabs()) const {
    if (rows == 0) return 0;
    auto* barrier = reinterpret_cast<std::uint64_t*>(&full);
    const int first_row = multicast_rank * (rows >> 1);
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab) {
      char* target = stage + slab * layout.slab_bytes() + first_row * layout.slab_row_bytes();
      const int byte = first_byte + slab * layout.slab_row_bytes();
      if (multicast_size == 1) {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, std::uint64_t(hint), target, byte, row, batch);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, mask, std::uint64_t(hint), target,
                                               byte, row + first_row, batch);
      }
    }
    return slabs * rows * layout.slab_row_bytes();
  }
};

/// Copies the 128x4 tiles of scales that a stage needs. Tiles past the matrix are not loaded:
/// the decoder ignores scales past K, and the epilogue rows past N.
template <Config c>
class ScaleTileLoader {
 public:
  __device__ ScaleTileLoader(const Params& params, const Tile& tile) {
    const View& scales = params.op.b.scales;
    if (!params.block_scales || tile.channel >= scales.rows) return;
    tiles_ = int(scales.columns) / scale_tile_columns;
    row_ = &at<char>(scales, tile.batch, tile.channel / scale_tile_rows * scale_tile_rows, 0);
  }

  /// Returns the transaction bytes.
  __device__ int load(const PipelineState<c>& stage, unsigned step) const {
    static_assert(scale_tile_rows % c.channels() == 0);
    if (tiles_ == 0) return 0;
    const int first = step * c.tile_k / c.scale_tile_k();
    const int bytes = min(c.scale_tiles(), tiles_ - first) * scale_tile_bytes;
    cute::SM90_BULK_COPY_G2S::copy(row_ + first * scale_tile_bytes,
                                   reinterpret_cast<std::uint64_t*>(&stage.full_barrier()),
                                   stage.scales(), bytes);
    return bytes;
  }

 private:
  const char* row_ = nullptr;
  int tiles_ = 0;
};

/// Loads the scales and zero points of the integer groups that a stage overlaps. TMA fills those
/// past the matrix with zeros.
template <Config c>
class GroupScaleLoader {
 public:
  __device__ GroupScaleLoader(const Params& params, const Tile& tile)
      : params_(params), channel_(tile.channel), batch_(tile.batch) {}

  /// Returns the transaction bytes.
  __device__ int load(const PipelineState<c>& stage, unsigned step) const {
    const GroupLayout& layout = params_.group_layout;
    const auto load_box = [&](const CUtensorMap& map, int offset, bool batched) {
      cute::SM90_TMA_LOAD_3D::copy(&map, reinterpret_cast<std::uint64_t*>(&stage.full_barrier()),
                                   std::uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   stage.scales() + offset, channel_,
                                   step * c.tile_k >> layout.log2_group_size, batched ? batch_ : 0);
    };
    load_box(params_.group_maps.scales, 0, params_.batched_scales);
    if (layout.zero_point_offset != 0)
      load_box(params_.group_maps.zero_points, layout.zero_point_offset,
               params_.batched_zero_points);
    return layout.transfer_bytes;
  }

 private:
  const Params& params_;
  int channel_;
  int batch_;
};

template <Config c>
struct NullScaleLoader {
  __device__ NullScaleLoader(const Params& /*params*/, const Tile& /*tile*/) {}
  __device__ int load(const PipelineState<c>& /*stage*/, unsigned /*step*/) const { return 0; }
};

/// Loads the scales that the weight decoder applies.
template <Config c>
using WeightScaleLoader =
    std::conditional_t<c.decoder.has_integer_groups(), GroupScaleLoader<c>,
                       std::conditional_t<c.decodes(), ScaleTileLoader<c>, NullScaleLoader<c>>>;

/// The shared memory address of this lane's first FP32 block scale of a slab.
template <Config c>
__device__ __forceinline__ uint32_t get_scale_target(const PipelineState<c>& stage, int slab) {
  return cute::cast_smem_ptr_to_uint(stage.scales()) +
         (slab * (c.rows() + c.columns) + threadIdx.x % warp_size) * 4;
}

/// A last stage may reach past K, where the operands are zero. It reuses the last scales.
template <Config c>
__device__ __forceinline__ bool has_next_slab(const Params& params, int step, int slab) {
  constexpr int slabs = c.tile_k / promotion_k;
  return slabs == 1 || (step * slabs + slab + 1) * promotion_k < int(params.op.b.values.columns);
}

/// One warp's copies of an operand's FP32 block scales, which may have any strides. Offsets are
/// computed once for each tile: this warp gets few issue slots beside the mainloop.
template <int count>
class ScaleCopier {
 public:
  ScaleCopier() = default;
  /// Entry i is the scale of row `first_row + get_row(i)`. Block heights are powers of two.
  template <class GetRow>
  __device__ ScaleCopier(const Tensor& tensor, const Tile& tile, int first_row, int first_block,
                         const GetRow& get_row)
      : next_(&at<char>(tensor.scales, 0, 0, 0) +
              get_offset(tensor.scales, tile.batch, 0, first_block) * sizeof(float)),
        step_(uint32_t(tensor.scales.column_stride) * sizeof(float)) {
    const int lane = prevent_rematerialization(threadIdx.x % warp_size);
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      const uint32_t row = first_row + min(get_row(i * warp_size + lane), count - 1);
      const int shift = log2_of(tensor.format.block_rows);
      const int block = min(tensor.format.gated_blocks
                                ? (get_gated_output_index(row) >> shift) * 2 + row / gate_run % 2
                                : row >> shift,
                            uint32_t(tensor.scales.rows) - 1);
      offsets_[i] = block * uint32_t(tensor.scales.row_stride) * sizeof(float);
    }
  }

  __device__ void prefetch() const { prefetch_to_l2(next_ + offsets_[0]); }

  /// Copies the first `32 * iterations` entries of the current block of K.
  template <int iterations = ceil_div(count, warp_size)>
  __device__ void copy(uint32_t target) const {
#pragma unroll
    for (int i = 0; i < iterations; ++i) {
      if ((i + 1) * warp_size > count && i * warp_size + threadIdx.x % warp_size >= count) continue;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target + i * warp_size * 4),
                   "l"(next_ + offsets_[i])
                   : "memory");
    }
  }

  __device__ void advance(bool has_next) { next_ += has_next ? step_ : 0; }

 private:
  static constexpr int per_lane = ceil_div(count, warp_size);

  const char* next_;
  uint32_t step_;
  uint32_t offsets_[per_lane];
};

}  // namespace quantgemm::cuda::wgmma
