// A k-step's operands in registers, and the decoders that multiply them.
#pragma once

#include "cuda/common/decoder.cuh"
#include "cuda/streaming/loader.cuh"

namespace quantgemm::cuda::streaming {

/// [column fragment][element]. Elements 0 and 1 are of a lane's upper row, 2 and 3 of its lower.
template <Config c>
using RowAccumulators = float[c.column_fragments][4];

/// Where in a stage a lane's loads start.
template <Config c>
struct OperandOffsets {
  int weights;
  int tokens[c.column_fragments];

  /// The lane reads `chunk` of a fragment's `row`, and `vector` of its `column`.
  __device__ __forceinline__ OperandOffsets(const SharedLayout& layout, int token_count,
                                            unsigned row, unsigned chunk, unsigned column,
                                            unsigned vector)
      : weights(layout.weights_offset + get_chunk_offset(row, chunk)) {
    // Columns past the last token repeat it, since the stages have no room for them.
#pragma unroll
    for (int i = 0; i < c.column_fragments; ++i)
      tokens[i] = get_token_offset<c>(min(int(i * mma_columns + column), token_count - 1), vector);
  }
};

/// One k-step of `rows` fragments of weights, still packed, and of 16-bit activations.
template <Config c, int rows>
struct StepOperands {
  uint32_t words[rows][chunk_count][2];  ///< The last index is the upper or lower row.
  uint32_t activations[c.column_fragments][chunk_count][2][2];

  /// This lane's `ldmatrix` rows.
  __device__ __forceinline__ static OperandOffsets<c> get_offsets(const SharedLayout& layout,
                                                                  const WarpTile& tile) {
    const unsigned lane = tile.lane;
    return {layout, tile.tokens, lane % mma_rows, lane / mma_rows, lane % 8, lane / 8};
  }

  __device__ __forceinline__ void load(int stage, int tokens, const OperandOffsets<c>& offsets) {
#pragma unroll
    for (int chunk = 0; chunk < chunk_count; ++chunk) {
#pragma unroll
      for (int row = 0; row < rows && chunk % 2 == 0; ++row) {
        auto& target = words[row];
        ldmatrix_x4(stage + (offsets.weights ^ (chunk * 16)) + row * fragment_bytes,
                    target[chunk][0], target[chunk][1], target[chunk + 1][0], target[chunk + 1][1]);
      }
#pragma unroll
      for (int column = 0; column < c.column_fragments; ++column) {
        auto& target = activations[column][chunk];
        ldmatrix_x4(tokens + (offsets.tokens[column] ^ (chunk * 2 * packing_group)), target[0][0],
                    target[0][1], target[1][0], target[1][1]);
      }
    }
  }

  /// Accumulates one chunk of one fragment, whose decoded pairs are [upper or lower row][8 of K].
  __device__ __forceinline__ void multiply_chunk(RowAccumulators<c>& accumulators,
                                                 const uint32_t (&pairs)[2][4], int chunk) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t fragment[4] = {pairs[0][2 * i], pairs[1][2 * i], pairs[0][2 * i + 1],
                                    pairs[1][2 * i + 1]};
#pragma unroll
      for (int column = 0; column < c.column_fragments; ++column)
        mma_sync<c.math>(accumulators[column], fragment, activations[column][chunk][i]);
    }
  }
};

/// Each lane converts the scales of its `lane_channels`. This returns those of one of the two rows
/// that the calling lane holds of a fragment.
template <class T, int count>
__device__ __forceinline__ T share_row_value(const T (&values)[count], int fragment, int half,
                                             unsigned lane) {
  return __shfl_sync(~0U, values[fragment / 2], fragment % 2 * mma_rows + half * 8 + lane / 4);
}

/// The scale and the zero point of `channel`, from a slot of a stage.
template <Config c>
__device__ __forceinline__ std::pair<float, int> load_group_parameters(const Params& params,
                                                                       int slot, unsigned channel) {
  const GroupScaleReader reader(params.scale_bytes, params.has_f16_scales, channel);
  return {reader.convert(shared_at<uint32_t>(slot + (channel * params.scale_bytes & ~3))),
          shared_at<std::int8_t>(slot + 4 * c.channels() + channel)};
}

/// The tensor cores multiply `element - zero_point`, and the group's scale then multiplies their
/// FP32 partial sum. No weight is rounded, whatever the scale's type.
template <Config c>
class Int4Decoder {
 public:
  __device__ __forceinline__ void load_scales(const Params& params, int stage, unsigned lane) {
#pragma unroll
    for (int i = 0; i < c.scale_slots() * c.lane_channels(); ++i) {
      const int slot = i / c.lane_channels();
      const int part = i % c.lane_channels();
      const auto [scale, zero_point] = load_group_parameters<c>(
          params, stage + slot * c.scale_slot_bytes(), part * warp_size + lane);
      scales_[slot][part] = scale;
      offsets_[slot][part] =
          multiply_pairs<c.math>((zero_point + int4_offset) * 0x10001U, low_gain | 0x80008000);
    }
  }

  template <int rows>
  __device__ __forceinline__ void multiply(RowAccumulators<c> (&accumulators)[rows],
                                           const StepOperands<c, rows>& operands,
                                           unsigned lane) const {
    // Two chains of dependent MMAs hide their latency, and more partial sums would spill.
    constexpr int batch = 2 / c.column_fragments;
#pragma unroll
    for (int slot = 0; slot < c.scale_slots(); ++slot) {
#pragma unroll
      for (int first = 0; first < rows; first += batch)
        multiply_group<batch>(accumulators, operands, slot, first, lane);
    }
  }

 private:
  static constexpr uint32_t low_gain = power_pair<c.math>(info(c.math).exponent_bias);
  static constexpr uint32_t high_gain = power_pair<c.math>(info(c.math).exponent_bias - 4);

  /// Accumulates the chunks of one scale slot for up to `batch` fragments from `first` on.
  template <int batch, int rows>
  __device__ __forceinline__ void multiply_group(RowAccumulators<c> (&accumulators)[rows],
                                                 const StepOperands<c, rows>& operands, int slot,
                                                 int first, unsigned lane) const {
    constexpr int chunks_per_scale = chunk_count / c.scale_slots();
    uint32_t offsets[batch][2];
    RowAccumulators<c> partials[batch] = {};
#pragma unroll
    for (int i = 0; i < chunks_per_scale * batch; ++i) {
      const int chunk = slot * chunks_per_scale + i / batch;
      const int row = i % batch;
      if (first + row >= rows) continue;
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (i < batch)
          offsets[row][half] = share_row_value(offsets_[slot], first + row, half, lane);
        decode_word(operands.words[first + row][chunk][half], offsets[row][half], pairs[half]);
      }
      operands.multiply_chunk(partials[row], pairs, chunk);
    }
#pragma unroll
    for (int i = 0; i < 2 * batch; ++i) {
      const int row = i / 2;
      if (first + row >= rows) continue;
      const float scale = share_row_value(scales_[slot], first + row, i % 2, lane);
#pragma unroll
      for (int j = 0; j < 2 * c.column_fragments; ++j) {
        const int element = i % 2 * 2 + j % 2;
        float& accumulator = accumulators[first + row][j / 2][element];
        accumulator = fmaf(partials[row][j / 2][element], scale, accumulator);
      }
    }
  }

  /// The low byte of a 16-bit float is linear in its bits, subnormals included. So both nibbles of
  /// a byte decode with a mask and an exact FMA, and a word needs a single shift.
  __device__ __forceinline__ static void decode_word(uint32_t word, uint32_t offset,
                                                     uint32_t (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; j += 2, word >>= 8) {
      pairs[j] = multiply_add_pairs<c.math>(word & 0x000F000F, low_gain, offset);
      pairs[j + 1] = multiply_add_pairs<c.math>(word & 0x00F000F0, high_gain, offset);
    }
  }

  float scales_[c.scale_slots()][c.lane_channels()];
  uint32_t offsets_[c.scale_slots()][c.lane_channels()];
};

/// An E2M1 element times its block scale is exact in the math type.
template <Config c>
class Fp4Decoder {
 public:
  __device__ __forceinline__ void load_scales(const Params& /*params*/, int stage, unsigned lane) {
#pragma unroll
    for (int i = 0; i < c.scale_slots() * c.lane_channels(); ++i) {
      const int slot = i / c.lane_channels();
      const int part = i % c.lane_channels();
      const uint32_t codes =
          shared_at<uint32_t>(stage + slot * c.scale_slot_bytes() + 4 * (part * warp_size + lane));
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t scales = is_nvfp4 ? widen_pair<formats::nvfp4.scale, c.math>(codes, pair)
                                         : widen_exponents(codes >> 16 * pair);
        scales_[2 * slot + pair][part] = folds_gain ? multiply_pairs<c.math>(scales, gain) : scales;
      }
    }
  }

  template <int rows>
  __device__ __forceinline__ void multiply(RowAccumulators<c> (&accumulators)[rows],
                                           const StepOperands<c, rows>& operands,
                                           unsigned lane) const {
    uint32_t scales[rows][2];
#pragma unroll
    for (int i = 0; i < chunk_count * rows; ++i) {
      const int chunk = i / rows;
      const int row = i % rows;
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (is_nvfp4 || chunk % 2 == 0)
          scales[row][half] =
              share_row_value(scales_[is_nvfp4 ? chunk : chunk / 2], row, half, lane);
        spread_e2m1<c.math>(operands.words[row][chunk][half], pairs[half]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t pair =
              folds_gain ? pairs[half][j] : multiply_pairs<c.math>(pairs[half][j], gain);
          pairs[half][j] =
              multiply_by_half<c.math>(pair, scales[row][half], is_nvfp4 ? j >= 2 : chunk % 2 == 1);
        }
      }
      operands.multiply_chunk(accumulators[row], pairs, chunk);
    }
  }

 private:
  static constexpr bool is_nvfp4 = c.decoder == Decoder::nvfp4;
  /// An MX scale times the gain could overflow f16.
  static constexpr bool folds_gain = is_nvfp4 || c.math == Type::bf16;
  static constexpr uint32_t gain = e2m1_gain<c.math>(c.headroom());

  /// The two low bytes. Times zero, the infinity that code 255 looks like gives the NaN that it is.
  __device__ __forceinline__ static uint32_t widen_exponents(uint32_t codes) {
    const uint32_t powers = __byte_perm(codes, 0, 0x4140) << info(Type::bf16).mantissa_bits;
    const auto pair = to_pair<Type::bf16>(multiply_add_pairs<Type::bf16>(powers, 0, powers));
    return c.math == Type::bf16 ? to_bits(pair)
                                : pack_halves<c.math>(__low2float(pair), __high2float(pair));
  }

  uint32_t scales_[2 * c.scale_slots()][c.lane_channels()];  ///< Pairs along K.
};

}  // namespace quantgemm::cuda::streaming
