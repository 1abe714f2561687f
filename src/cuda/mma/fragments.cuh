// Loads a warp's fragments from a pipeline stage, and decodes the weights.
#pragma once

#include "cuda/mma/cta.cuh"

namespace quantgemm::cuda::mma {

/// A thread's coordinates in a tile. Its warp has `row_blocks` by `column_blocks` instructions. The
/// rows of each two blocks are interleaved so that the thread holds four adjacent channels.
template <Tiling t>
struct ThreadCoordinates {
  static constexpr int row_blocks = t.warp_channels / 16;
  static constexpr int column_blocks = t.warp_tokens / 8;
  static constexpr int channel_warps = t.channels / t.warp_channels;

  __device__ static unsigned lane() { return get_thread_index() % warp_size; }
  __device__ static unsigned slice() { return t.slices == 1 ? 0 : warp() / t.slice_warps(); }
  __device__ static unsigned warp_channel() { return warp() % channel_warps * t.warp_channels; }
  __device__ static unsigned warp_token() {
    return warp() % t.slice_warps() / channel_warps * t.warp_tokens;
  }
  static constexpr int block_channel(int block) { return block / 2 * 32 + block % 2 * 2; }

  /// Of accumulator i of an instruction.
  __device__ static int channel(int row_block, int i) {
    return warp_channel() + lane() / 4 * 4 + block_channel(row_block) + i / 2;
  }
  __device__ static int token(int column_block, int i) {
    return warp_token() + lane() % 4 * 2 + column_block * 8 + i % 2;
  }

 private:
  __device__ static unsigned warp() { return get_thread_index() / warp_size; }
};

template <Tiling t, class Accumulator>
struct Accumulators {
  Accumulator values[ThreadCoordinates<t>::row_blocks][ThreadCoordinates<t>::column_blocks][4] = {};

  /// Calls `visit(row_block, column_block, i)` for each.
  template <class Visitor>
  __device__ __forceinline__ static void for_each(const Visitor& visit) {
    constexpr int columns = ThreadCoordinates<t>::column_blocks;
#pragma unroll
    for (int i = 0; i < ThreadCoordinates<t>::row_blocks * columns * 4; ++i)
      visit(i / 4 / columns, i / 4 % columns, i % 4);
  }

  template <class Other>
  __device__ __forceinline__ Accumulators<t, Other> bit_cast() const {
    Accumulators<t, Other> other;
    for_each([&](int row, int column, int i) {
      other.values[row][column][i] = std::bit_cast<Other>(values[row][column][i]);
    });
    return other;
  }
};

/// The operands of one MMA step of a warp: 32 bytes of K.
template <Tiling t>
struct Fragments {
  uint32_t weights[ThreadCoordinates<t>::row_blocks][4] = {};
  uint32_t tokens[ThreadCoordinates<t>::column_blocks][2] = {};

  template <Type math>
  __device__ __forceinline__ void accumulate_into(
      Accumulators<t, AccumulatorType<math>>& accumulators) const {
    constexpr int columns = ThreadCoordinates<t>::column_blocks;
#pragma unroll
    for (int row = 0; row < ThreadCoordinates<t>::row_blocks; ++row) {
#pragma unroll
      for (int i = 0; i < columns; ++i) {
        const int column =
            row % 2 == 0 ? i : columns - 1 - i;  // Serpentine order reuses an operand.
        mma_sync<math>(accumulators.values[row][column], weights[row], tokens[column]);
      }
    }
  }
};

/// A row block's operand from two words of 8-bit codes. The thread's four adjacent codes replace
/// the elements that the instruction assigns it, so the other operand must do likewise.
template <Type element, Type math>
__device__ __forceinline__ void widen_rows(const uint32_t* words, uint32_t (&operand)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) operand[i] = widen_pair<element, math>(words[i % 2], i / 2);
}

/// One half of E4M3 operands in f16.
template <Tiling t>
__device__ __forceinline__ Fragments<t> widen_fragments(const Fragments<t>& codes, int half) {
  Fragments<t> wide;
#pragma unroll
  for (int row = 0; row < ThreadCoordinates<t>::row_blocks; ++row)
    widen_rows<Type::e4m3, Type::f16>(codes.weights[row] + 2 * half, wide.weights[row]);
#pragma unroll
  for (int i = 0; i < 2 * ThreadCoordinates<t>::column_blocks; ++i)
    wide.tokens[i / 2][i % 2] = widen_pair<Type::e4m3, Type::f16>(codes.tokens[i / 2][half], i % 2);
  return wide;
}

template <Config c>
class FragmentReader {
  using P = ThreadCoordinates<Tiling(c)>;

 public:
  static constexpr int mma_steps = c.warp_bytes() / instruction_bytes;
  /// FP4 weights are decoded times 2^-headroom, which keeps any code times any scale in range.
  static constexpr int headroom = !c.has_fp4_weights()   ? 0
                                  : c.has_fp8_scales()   ? 7
                                  : c.math == Type::bf16 ? 2
                                                         : 0;

  __device__ __forceinline__ explicit FragmentReader(bool packed) {
    const int pipeline = get_pipeline_address<Tiling(c)>();
    const unsigned lane = P::lane();
    const unsigned byte = P::slice() * c.warp_bytes();
    weight_offset_ = c.weight_layout().offset(P::warp_channel() + lane % 8 * 4 + lane / 8 % 2,
                                              byte / c.width_ratio() + lane / 16 * 16);
    token_offset_ =
        c.weight_layout().bytes() +
        (widens_bytes ? c.token_layout().offset(P::warp_token() + lane / 4, byte + lane % 4 * 8)
                      : c.token_layout().offset(P::warp_token() + lane % 8 + lane / 16 * 8,
                                                byte + lane / 8 % 2 * 16));
    weight_offset_ = prevent_rematerialization(pipeline + weight_offset_);
    token_offset_ = prevent_rematerialization(pipeline + token_offset_);
    if constexpr (c.decodes_scales()) {
      const unsigned share = shares_scales ? lane % 4 : 0;
      const unsigned k = P::slice() * c.warp_k() + share / 2 * 32 % c.warp_k();
      const int word = k / c.word_k() * c.channels + P::channel(0, 0) + share % 2;
      scale_offset_ = prevent_rematerialization(pipeline + c.channel_scales_offset() + 4 * word +
                                                k / c.scale_block() % 4);
    }
    // Packed, a word spans both NVFP4 blocks of its 32 weights. Unpacked, it lies in one.
    if (c.has_fp8_scales())
      scale_order_ = prevent_rematerialization(packed ? 0x3210 : lane % 4 < 2 ? 0x1010 : 0x3232);
  }

  /// MMA steps must be read in order.
  __device__ __forceinline__ Fragments<Tiling(c)> read(int stage, int step, int mma_step) {
    Fragments<Tiling(c)> fragments;
#pragma unroll
    for (int row = 0; row < P::row_blocks; ++row) {
      load_weights(stage, mma_step, row);
      if constexpr (c.decodes_scales()) {
        if (mma_step % 2 == 0) read_scales(stage, step, mma_step, row);
      }
      decode(mma_step, row, fragments.weights[row]);
    }
#pragma unroll
    for (int column = 0; column < P::column_blocks; column += 2)
      load_tokens(stage, mma_step, column, fragments.tokens[column], fragments.tokens[column + 1]);
    return fragments;
  }

  /// The codes of a row block. One load serves `width_ratio` consecutive MMA steps.
  __device__ __forceinline__ const uint32_t* load_weights(int stage, int mma_step, int row) {
    uint32_t (&words)[4] = words_[row];
    if (mma_step % c.width_ratio() == 0) {
      ldmatrix_x4(c.weight_layout().advance(stage + weight_offset_, P::block_channel(row),
                                            mma_step / c.width_ratio() * instruction_bytes),
                  words[0], words[1], words[2], words[3]);
    }
    return words;
  }

  /// The fragments of column blocks `column` and `column + 1`.
  __device__ __forceinline__ void load_tokens(int stage, int mma_step, int column,
                                              uint32_t (&first)[2], uint32_t (&second)[2]) const {
    const auto get_address = [&](int block) {
      return c.token_layout().advance(stage + token_offset_, block * 8,
                                      mma_step * instruction_bytes);
    };
    if constexpr (widens_bytes) {
      const uint2 words[2] = {shared_at<uint2>(get_address(column)),
                              shared_at<uint2>(get_address(column + 1))};
      first[0] = words[0].x;
      first[1] = words[0].y;
      second[0] = words[1].x;
      second[1] = words[1].y;
    } else {
      ldmatrix_x4(get_address(column), first[0], first[1], second[0], second[1]);
    }
  }

 private:
  static constexpr bool widens_bytes = c.width_ratio() == 2 && !c.decodes_to_bytes();
  /// A warp's step is at most twice 32 of K. The four lanes that share two rows can each convert
  /// the scales of one row and one such half. In the widest warps, sm80's shuffles would cause
  /// spills.
  static constexpr bool shares_scales = c.warp_tokens <= 64;

  __device__ __forceinline__ void read_scales(int stage, int step, int mma_step, int row) {
    const int skipped = unsigned(step) * c.tile_k() % c.word_k() / c.scale_block();
    const auto load = [&](int bytes) {
      return load_scale_pair<c.scales, c.math>(
          &shared_at(stage + scale_offset_ + skipped + 4 * P::block_channel(row) + bytes),
          e2m1_gain<c.math>(headroom));
    };
    if (shares_scales && mma_step == 0) own_scales_[row] = load(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = shares_scales ? __shfl_sync(~0U, own_scales_[row], mma_step + half, 4)
                                          : load(4 * half + mma_step / 2 * 32 / c.scale_block());
      scales_[row][half] = c.has_fp8_scales() ? __byte_perm(pair, 0, scale_order_) : pair;
    }
  }

  __device__ __forceinline__ void decode(int mma_step, int row, uint32_t (&operand)[4]) const {
    if constexpr (c.width_ratio() == 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) operand[i] = words_[row][i];
    } else if constexpr (c.width_ratio() == 2) {
      widen_rows<c.weights, c.math>(words_[row] + mma_step % 2 * 2, operand);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pairs[4];
        spread_e2m1<c.math>(words_[row][mma_step / 2 * 2 + i % 2], pairs);
        operand[i] = pairs[mma_step % 2 * 2 + i / 2];
        // MX scales span the whole range, so the gain cannot go into them.
        if constexpr (!c.has_fp8_scales())
          operand[i] = multiply_pairs<c.math>(operand[i], e2m1_gain<c.math>(headroom));
      }
    }
    if constexpr (c.decodes_scales()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        operand[i] = multiply_by_half<c.math>(operand[i], scales_[row][i % 2],
                                              c.has_fp8_scales() && mma_step % 2 == 1);
      }
    }
  }

  int weight_offset_;
  int token_offset_;
  int scale_offset_;
  uint32_t scale_order_;
  uint32_t words_[P::row_blocks][4];
  uint32_t own_scales_[P::row_blocks];
  uint32_t scales_[P::row_blocks][2];
};

}  // namespace quantgemm::cuda::mma
