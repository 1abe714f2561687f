// The register decoders from 4-bit weights to 8-bit operands. Each holds one stage of a thread's
// two rows, and gives the scales with which their partial sums are promoted.
#pragma once

#include "cuda/common/byte_decoder.cuh"
#include "cuda/wgmma/block_decoder.cuh"

namespace quantgemm::cuda::wgmma {

/// Of a thread's upper and lower row.
using RowScales = std::array<float, 2>;

__device__ __forceinline__ void set_fragment_row(uint32_t (&fragment)[4], int half,
                                                 DecodedBytes bytes) {
  fragment[half] = bytes.even;
  fragment[2 + half] = bytes.odd;
}

/// INT4 to INT8 or E4M3. Only INT8 takes zero points. `spans_stage` is about a group.
template <Config c, bool has_zero_points, bool spans_stage>
class GroupByteDecoder {
 public:
  __device__ __forceinline__ GroupByteDecoder(const Consumer<c>& consumer, const Tile& /*tile*/,
                                              const Params& params)
      : layout_(params.group_layout),
        scale_bytes_(prevent_rematerialization(layout_.scale_row_bytes / c.channels())),
        reader_(scale_bytes_, prevent_rematerialization(params.op.b.format.scale == Type::f16),
                consumer.get_row(0, 0)),
        weight_offset_(prevent_rematerialization(PackedWords<c>::get_lane_offset(consumer))),
        scale_offset_(prevent_rematerialization(consumer.get_row(0, 0) * scale_bytes_ & ~3)),
        zero_point_offset_(layout_.zero_point_offset + consumer.get_row(0, 0)) {}

  __device__ __forceinline__ void load_stage(const PipelineState<c>& stage) {
    codes_.load(stage.weights(), weight_offset_, 0);
    load_group(stage, 0);
  }

  /// Whether one scale serves all chunks of the stage.
  __device__ __forceinline__ bool has_one_scale() const { return spans_stage; }

  /// Otherwise this precedes each `decode_chunk`.
  __device__ __forceinline__ void select_chunk(const PipelineState<c>& stage, int chunk) {
    load_group(stage, chunk * chunk_k >> layout_.log2_group_size);
  }

  __device__ __forceinline__ void decode_chunk(int chunk, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t word = codes_.words[chunk][half];
      set_fragment_row(fragment, half,
                       has_zero_points     ? decode_int4_to_int8(word, zero_points_[half])
                       : c.mma == Type::i8 ? decode_int4_to_int8(word)
                                           : decode_int4_to_e4m3(word));
    }
  }

  __device__ __forceinline__ RowScales get_scales() const {
    constexpr float factor = has_zero_points ? 1 : 1.F / int4_byte_gain;
    return {reader_.convert(scale_words_[0]) * factor, reader_.convert(scale_words_[1]) * factor};
  }

 private:
  __device__ __forceinline__ void load_group(const PipelineState<c>& stage, int group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_words_[half] =
          *reinterpret_cast<const uint32_t*>(stage.scales() + group * layout_.scale_row_bytes +
                                             scale_offset_ + 8 * half * scale_bytes_);
      if constexpr (has_zero_points)
        zero_points_[half] =
            std::int8_t(stage.scales()[group * c.channels() + zero_point_offset_ + 8 * half]);
    }
  }

  GroupLayout layout_;
  int scale_bytes_;
  GroupScaleReader reader_;
  int weight_offset_;
  int scale_offset_;
  int zero_point_offset_;
  PackedWords<c> codes_;
  uint32_t scale_words_[2];
  int zero_points_[2];
};

/// MXFP4 to E4M3. A row's four scales fold into its codes as ratios to the first, if those are
/// within the table's range. The warpgroup tests that in each stage, so any scales give exact
/// operands, also those that are loaded after a graph was captured.
template <Config c>
class MxByteDecoder {
 public:
  __device__ __forceinline__ MxByteDecoder(const Consumer<c>& consumer, const Tile& tile,
                                           const Params& params)
      : barrier_(1 + consumer.warpgroup),
        remaining_bits_((int(params.op.b.values.columns) - tile.first_step * c.tile_k) / chunk_k *
                        4),
        weight_offset_(prevent_rematerialization(PackedWords<c>::get_lane_offset(consumer))) {
    const int row = consumer.get_row(0, 0);
    const int first_row = c.channels() < scale_tile_rows ? tile.channel % scale_tile_rows : 0;
    scale_offset_ = prevent_rematerialization(offset_in_scale_tile(first_row + row, 0));
    tested_bits_ = prevent_rematerialization(tile.channel + row < params.channels ? byte_signs : 0);
  }

  __device__ __forceinline__ void load_stage(const PipelineState<c>& stage) {
    codes_.load(stage.weights(), weight_offset_, 0);
    selector_ = 0x3210 & ~(~0U << min(remaining_bits_, 16));
    remaining_bits_ -= 16;
    uint32_t violations = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t word = load_scales(stage, half);
      const uint32_t first = __byte_perm(word, 0, 0);
      shifts_[half] = word - first + unit_shifts;
      scales_[half] = bits_to_float(first << 23 & infinity_bits);
      // With a first scale from 64 to 191, a shift that is out of range cannot wrap into it.
      violations |=
          shifts_[half] | (shifts_[half] + (127 - max_shift) * 0x01010101) | ~(first + 0x40404040);
    }
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %1, 0; barrier.red.and.aligned.pred p, %2, %3, p; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(folds_)
        : "r"(violations & tested_bits_), "r"(barrier_), "n"(warpgroup_threads));
  }

  /// The vote tells the compiler that the result is warp-uniform.
  __device__ __forceinline__ bool has_one_scale() const { return __all_sync(~0U, folds_); }

  __device__ __forceinline__ void select_chunk(const PipelineState<c>& stage, int chunk) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = decode(Type::ue8m0, load_scales(stage, half) >> 8 * chunk & 0xFF);
      shifts_[half] = unit_shifts;
    }
  }

  __device__ __forceinline__ void decode_chunk(int chunk, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      set_fragment_row(fragment, half,
                       decode_e2m1_to_e4m3(codes_.words[chunk][half],
                                           __byte_perm(shifts_[half], 0, 0x4440 + chunk)));
    }
  }

  __device__ __forceinline__ RowScales get_scales() const { return scales_; }

 private:
  static constexpr uint32_t max_shift = max_e4m3_fold - min_e4m3_fold;
  static constexpr uint32_t unit_shifts = -min_e4m3_fold * 0x01010101;

  /// A row's four. The first replaces the padding past K.
  __device__ __forceinline__ uint32_t load_scales(const PipelineState<c>& stage, int half) const {
    const char* source = stage.scales() + scale_offset_ + offset_in_scale_tile(8 * half, 0);
    return permute_bytes(*reinterpret_cast<const uint32_t*>(source), 0, selector_);
  }

  int barrier_;
  int remaining_bits_;  ///< Of a selector with four for each chunk up to K.
  int weight_offset_;
  int scale_offset_;
  uint32_t tested_bits_;  ///< None for rows past N, whose results are not stored.
  uint32_t selector_;
  PackedWords<c> codes_;
  RowScales scales_;
  uint32_t shifts_[2];  ///< A byte for each chunk.
  uint32_t folds_;
};

}  // namespace quantgemm::cuda::wgmma
