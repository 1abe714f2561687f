// A k-step of INT4 weights and INT8 activations. A lane holds one whole chunk of each operand, so
// it can put the activations into the decoder's order itself, and no pass has to.
#pragma once

#include "cuda/common/byte_decoder.cuh"
#include "cuda/epilogue/tile_terms.cuh"
#include "cuda/streaming/fragments.cuh"

namespace quantgemm::cuda::streaming {

template <Config c, int rows>
struct ByteOperands {
  Vec4<uint32_t> words[rows][2];  ///< The last index is the upper or lower row.
  /// What meets the even nibbles of each word, and the odd ones.
  Vec4<uint32_t> activations[c.column_fragments][2];

  __device__ __forceinline__ static OperandOffsets<c> get_offsets(const SharedLayout& layout,
                                                                  const WarpTile& tile) {
    const unsigned lane = tile.lane;
    return {layout, tile.tokens, lane / 4, lane % 4, lane / 4, lane % 4 * 2};
  }

  __device__ __forceinline__ void load(int stage, int tokens, const OperandOffsets<c>& offsets) {
#pragma unroll
    for (int i = 0; i < 2 * rows; ++i)
      words[i / 2][i % 2] =
          shared_at<Vec4<uint32_t>>(stage + offsets.weights + i * fragment_bytes / 2);
#pragma unroll
    for (int column = 0; column < c.column_fragments; ++column) {
      uint4 first = shared_at<uint4>(tokens + offsets.tokens[column]);
      uint4 second = shared_at<uint4>(tokens + (offsets.tokens[column] ^ 16));
      to_decoder_order(first, second);
      activations[column][0] = {first.x, first.y, first.z, first.w};
      activations[column][1] = {second.x, second.y, second.z, second.w};
    }
  }

  /// Accumulates `fragment`, which stands for word `index` of each lane.
  __device__ __forceinline__ void multiply_word(std::int32_t (&sums)[c.column_fragments][4],
                                                const uint32_t (&fragment)[4], int index) const {
#pragma unroll
    for (int column = 0; column < c.column_fragments; ++column) {
      mma_sync<Type::i8>(
          sums[column], fragment,
          {activations[column][0].values[index], activations[column][1].values[index]});
    }
  }
};

/// A k-step's sum is exact in int32. A zero point subtracts its multiple of the activations' sum,
/// which the tensor cores compute once for all fragments.
template <Config c>
class Int4ByteDecoder {
 public:
  __device__ __forceinline__ void load_scales(const Params& params, int stage, unsigned lane) {
#pragma unroll
    for (int part = 0; part < c.lane_channels(); ++part)
      std::tie(scales_[part], zero_points_[part]) =
          load_group_parameters<c>(params, stage, part * warp_size + lane);
  }

  template <int rows>
  __device__ __forceinline__ void multiply(RowAccumulators<c> (&accumulators)[rows],
                                           const ByteOperands<c, rows>& operands,
                                           unsigned lane) const {
    constexpr uint32_t minus_ones = std::uint8_t(-int4_byte_gain) * 0x01010101U;
    std::int32_t negated_sums[c.column_fragments][4] = {};
#pragma unroll
    for (int word = 0; word < 4; ++word)
      operands.multiply_word(negated_sums, {minus_ones, minus_ones, minus_ones, minus_ones}, word);
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      std::int32_t partials[c.column_fragments][4] = {};
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const DecodedBytes upper = decode_int4_to_int8(operands.words[row][0].values[word]);
        const DecodedBytes lower = decode_int4_to_int8(operands.words[row][1].values[word]);
        operands.multiply_word(partials, {upper.even, lower.even, upper.odd, lower.odd}, word);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float scale = share_row_value(scales_, row, half, lane);
        const int zero_point = share_row_value(zero_points_, row, half, lane);
#pragma unroll
        for (int i = 0; i < 2 * c.column_fragments; ++i) {
          const int sum =
              partials[i / 2][2 * half + i % 2] + zero_point * negated_sums[i / 2][i % 2];
          float& accumulator = accumulators[row][i / 2][2 * half + i % 2];
          accumulator = fmaf(float(sum), scale, accumulator);
        }
      }
    }
  }

 private:
  static_assert(c.decoder == Decoder::int4 && int4_byte_gain == 1 << -c.headroom());

  float scales_[c.lane_channels()];
  int zero_points_[c.lane_channels()];
};

}  // namespace quantgemm::cuda::streaming
