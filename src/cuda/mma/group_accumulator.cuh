// The inner loop for integer groups. Each weight minus its zero point is exact in the MMA type, and
// the scale multiplies FP32 partial accumulators, so no weight is rounded whatever the scale's
// type.
#pragma once

#include "cuda/common/byte_decoder.cuh"
#include "cuda/mma/fragments.cuh"
#include "cuda/mma/gather.cuh"

namespace quantgemm::cuda::mma {

template <Config c>
class GroupAccumulator {
  static constexpr Tiling t = c;
  using P = ThreadCoordinates<t>;
  using Decoder = IntegerDecoder<c.weights, c.math>;
  static_assert(P::row_blocks == 2, "a thread holds the four channels of one entry");

 public:
  /// Blocks of `group_block_k` in a warp's step. Each takes two MMA steps, or one in INT8.
  static constexpr int block_count = c.warp_k() / group_block_k;

  __device__ __forceinline__ GroupAccumulator()
      : entry_(prevent_rematerialization(
            (P::slice() * block_count * c.channels + P::channel(0, 0)) / 4)),
        scale_type_(get_header().op->b.format.scale),
        has_whole_steps_(get_header().op->b.format.block_k % c.warp_k() == 0) {}

  /// In INT8. Scaling costs more than the MMAs do, so a group that spans the step is scaled once.
  __device__ __forceinline__ void add_step(FragmentReader<c>& reader, int stage,
                                           Accumulators<t, float>& accumulators) const {
    if (has_whole_steps_) return add_byte_blocks<block_count>(reader, stage, 0, accumulators);
#pragma unroll
    for (int block = 0; block < block_count; ++block)
      add_byte_blocks<1>(reader, stage, block, accumulators);
  }

  /// In 16 bits. Blocks must come in order.
  __device__ __forceinline__ void add_block(FragmentReader<c>& reader, int stage, int block,
                                            Accumulators<t, float>& accumulators) const {
    const auto [scale_codes, zero_points] = load_entry(stage, block);
    uint32_t weights[2][P::row_blocks][4];  // [MMA step][row block]
    float scales[P::row_blocks][2];
#pragma unroll
    for (int row = 0; row < P::row_blocks; ++row) {
      const uint32_t* words = reader.load_weights(stage, 2 * block, row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int channel = 2 * row + half;
        scales[row][half] = decode_scale(scale_codes, channel);
        const Decoder decoder(std::int8_t(zero_points >> 8 * channel));
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          // A word holds the thread's codes of a whole block in 4 bits, and of one MMA step in 8.
          weights[pair / 2][row][pair % 2 * 2 + half] =
              c.width_ratio() == 4 ? decoder.decode_pair(words[2 * block + half], pair)
                                   : decoder.decode_pair(words[pair / 2 * 2 + half], pair % 2);
        }
      }
    }
#pragma unroll
    for (int column = 0; column < P::column_blocks; column += 2) {
      float partial[P::row_blocks][2][4] = {};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        uint32_t tokens[2][2];
        reader.load_tokens(stage, 2 * block + step, column, tokens[0], tokens[1]);
#pragma unroll
        for (int i = 0; i < 2 * P::row_blocks; ++i)
          mma_sync<c.math>(partial[i / 2][i % 2], weights[step][i / 2], tokens[i % 2]);
      }
#pragma unroll
      for (int i = 0; i < 2 * P::row_blocks; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float& accumulator = accumulators.values[i / 2][column + i % 2][j];
          accumulator = fmaf(partial[i / 2][i % 2][j], scales[i / 2][j / 2], accumulator);
        }
      }
    }
  }

 private:
  struct Entry {
    uint4 scale_codes;
    uint32_t zero_points;
  };

  __device__ __forceinline__ Entry load_entry(int stage, int block) const {
    const int entry = entry_ + block * c.channels / 4;
    const int address = get_pipeline_address<t>() + stage;
    return {shared_at<uint4>(address + c.channel_scales_offset() + 16 * entry),
            shared_at<uint32_t>(address + c.zero_points_offset() + 4 * entry)};
  }

  /// Accumulates `count` blocks of one group.
  template <int count>
  __device__ __forceinline__ void add_byte_blocks(FragmentReader<c>& reader, int stage, int first,
                                                  Accumulators<t, float>& accumulators) const {
    const auto [scale_codes, zero_points] = load_entry(stage, first);
    uint32_t weights[count][P::row_blocks][4];
    float scales[2 * P::row_blocks];
#pragma unroll
    for (int channel = 0; channel < 2 * P::row_blocks; ++channel)
      scales[channel] = decode_scale(scale_codes, channel);
#pragma unroll
    for (int i = 0; i < count * P::row_blocks; ++i) {
      const int block = i / P::row_blocks;
      const int row = i % P::row_blocks;
      const uint32_t* words = reader.load_weights(stage, first + block, row) + 2 * (first + block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const DecodedBytes bytes =
            decode_int4_to_int8(words[half], std::int8_t(zero_points >> 8 * (2 * row + half)));
        weights[block][row][half] = bytes.even;
        weights[block][row][2 + half] = bytes.odd;
      }
    }
    // Added to the bits of this float, a small integer converts by a subtraction, which older GPUs
    // issue four times as fast as a conversion.
    constexpr float origin = 0x1.8p23F;
#pragma unroll
    for (int column = 0; column < P::column_blocks; column += 2) {
      std::int32_t partial[2 * P::row_blocks][4];
#pragma unroll
      for (int i = 0; i < 8 * P::row_blocks; ++i) partial[i / 4][i % 4] = float_to_bits(origin);
#pragma unroll
      for (int block = 0; block < count; ++block) {
        uint32_t tokens[2][2];
        reader.load_tokens(stage, first + block, column, tokens[0], tokens[1]);
#pragma unroll
        for (int i = 0; i < 2 * P::row_blocks; ++i)
          mma_sync<Type::i8>(partial[i], weights[block][i / 2], tokens[i % 2]);
      }
#pragma unroll
      for (int i = 0; i < 2 * P::row_blocks; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float& accumulator = accumulators.values[i / 2][column + i % 2][j];
          accumulator =
              fmaf(bits_to_float(partial[i][j]) - origin, scales[i / 2 * 2 + j / 2], accumulator);
        }
      }
    }
  }

  /// Scale `index` of an entry, whose 16-bit scales fill only its first half.
  __device__ __forceinline__ float decode_scale(const uint4& codes, int index) const {
    const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
    const uint32_t half = words[index / 2] >> 16 * (index % 2) & 0xFFFF;
    return scale_type_ == Type::f32   ? decode(Type::f32, words[index])
           : scale_type_ == Type::f16 ? decode(Type::f16, half)
                                      : decode(Type::bf16, half);
  }

  int entry_;
  Type scale_type_;
  bool has_whole_steps_;
};

}  // namespace quantgemm::cuda::mma
