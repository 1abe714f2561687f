// LLM.int8's float term. After the integer mainloop, the outlier columns of the activations come
// through the same pipeline as 16-bit values, and their weights are widened in registers.
#pragma once

#include "cuda/common/decoder.cuh"
#include "cuda/wgmma/mainloop_smem.cuh"

namespace quantgemm::cuda::wgmma {

/// The outlier columns of a warp's 16 rows of weights, gathered from the pipeline stages.
/// Loading them from global memory would take a sector for each byte. A lane holds whole columns;
/// those outside the CTA's range of K stay zero.
template <Config c>
class GatheredWeights {
 public:
  __device__ __forceinline__ GatheredWeights(const Consumer<c>& consumer, const Outliers& outliers)
      : first_row_(consumer.get_warp_row(0)) {
#pragma unroll
    for (int i = 0; i < per_lane; ++i)
      columns_[i] = outliers.picks[i * warp_size + consumer.lane()];
  }

  __device__ __forceinline__ void gather_columns(const char* weights, int first_column) {
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      const unsigned column = columns_[i].column - first_column;
      if (column >= c.tile_k) continue;
      const auto* slab = reinterpret_cast<const std::uint8_t*>(weights) +
                         column / 128 * c.weight_layout().slab_bytes() + first_row_ * 128;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto load_byte = [&](int j) -> uint32_t {
          return slab[get_swizzled_offset(128, 4 * word + j, column % 128)];
        };
        bytes_[i][word] =
            load_byte(0) | load_byte(1) << 8 | load_byte(2) << 16 | load_byte(3) << 24;
      }
    }
    __syncwarp();
  }

  /// Writes the columns of one step in the layout of a TMA load.
  __device__ __forceinline__ void write_columns(char* weights, int step) const {
#pragma unroll
    for (int i = 0; i < per_lane; ++i) {
      const unsigned index = columns_[i].index - step * OutlierSteps<c>::tile_k;
      if (index >= OutlierSteps<c>::tile_k) continue;
#pragma unroll
      for (int row = 0; row < 16; ++row) {
        weights[first_row_ * 128 + get_swizzled_offset(128, row, index)] =
            char(bytes_[i][row / 4] >> 8 * (row % 4));
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int per_lane = Outliers::max_gathered_columns / warp_size;

  int first_row_;
  Outliers::Pick columns_[per_lane];
  uint32_t bytes_[per_lane][4] = {};
};

/// Multiplies `16 * steps` columns of the current stage. Any byte is a finite weight, so stale ones
/// in columns that were not gathered are multiplied by the activations' zeros.
template <Type math, int steps, Config c>
__device__ __forceinline__ void multiply_outliers(float (&accumulators)[c.columns / 2],
                                                  const Consumer<c>& consumer, int column) {
  uint32_t weights[steps][4];
#pragma unroll
  for (int i = 0; i < 4 * steps; ++i) {
    const int offset = get_swizzled_offset(128, consumer.get_row(0, 2 * i),
                                           column + i / 2 * 8 + consumer.lane() % 4 * 2);
    weights[i / 4][i % 4] = widen_pair<Type::i8, math>(
        *reinterpret_cast<const std::uint16_t*>(consumer.stage.weights() + offset));
  }
  const Descriptor tokens = consumer.stage.column_operand() +
                            column / Outliers::group * c.activation_layout().slab_bytes();
  fence_operands(weights);
  fence_operands(accumulators);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < steps; ++i)
    issue_wgmma<math>(accumulators, weights[i], tokens.encode(i * instruction_bytes), true);
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  fence_operands(accumulators);
}

template <Config c>
__device__ __forceinline__ void run_outlier_mainloop(Accumulators<c>& accumulators,
                                                     Consumer<c>& consumer,
                                                     SharedStorage<c>& shared, uint32_t terms_phase,
                                                     const Tile& tile, const Params& params) {
  static_assert(c.swapped && c.row_blocks == 1);
  const OutlierSteps<c> steps(params, tile, __shfl_sync(~0U, *params.outliers.count, 0));
  GatheredWeights<c> gathered(consumer, params.outliers);

  Accumulators<c, std::int32_t> integers =
      {};  // Uninitialized, they would be live for the whole kernel.
  run_plain_mainloop(integers, consumer, tile, [&](int step) {
    gathered.gather_columns(consumer.stage.weights(), step * c.tile_k);
    consumer.fence_stage_accesses();
  });
  shared.terms_full.wait(terms_phase);
#pragma unroll
  for (int i = 0; i < c.columns / 2; ++i)
    accumulators[0][i] = float(integers[0][i]) * shared.terms.inlier_scale[consumer.get_column(i)];

  const bool is_bf16 = params.outliers.values.type == Type::bf16;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; step += steps.stride, consumer.stage.advance()) {
    consumer.stage.wait_full();
    if (!steps.all) gathered.write_columns(consumer.stage.weights(), step);
    const int columns = min(steps.tile_k, steps.count - step * steps.tile_k);
#pragma unroll 1
    for (int column = 0; column < columns; column += Outliers::group) {
      if (columns - column <= 16) {
        is_bf16 ? multiply_outliers<Type::bf16, 1>(accumulators[0], consumer, column)
                : multiply_outliers<Type::f16, 1>(accumulators[0], consumer, column);
      } else {
        is_bf16 ? multiply_outliers<Type::bf16, 4>(accumulators[0], consumer, column)
                : multiply_outliers<Type::f16, 4>(accumulators[0], consumer, column);
      }
    }
    consumer.fence_stage_accesses();
    consumer.release_stage(consumer.stage.index());
  }
}

}  // namespace quantgemm::cuda::wgmma
