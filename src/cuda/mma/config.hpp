// One description of a tuned `mma.sync` kernel, from which the planner and the kernel derive sizes.
// Weights always take the instruction's 16 rows, and tokens its 8 columns.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/common/scale_placement.hpp"
#include "format/access.hpp"
#include "gemm/scheduler.hpp"

namespace quantgemm::cuda::mma {

inline constexpr int instruction_bytes = 32;  // Of K, in either operand.
inline constexpr int promotion_k = 128;
/// The K that integer groups are a multiple of.
inline constexpr int group_block_k = 32;
inline constexpr int max_threads = 256;
inline constexpr int header_bytes = 384;
inline constexpr int max_stages = 4;

/// How a CTA's warps partition a tile.
struct Tiling {
  int tokens;
  int channels;
  int warp_tokens;
  int warp_channels;
  /// Warps that split each step's K between them. They give a narrow tile enough warps, and narrow
  /// tiles fill the GPU at small M without a reduction across CTAs.
  int slices;
  int max_ctas_per_sm;

  constexpr int slice_warps() const { return tokens / warp_tokens * channels / warp_channels; }
  constexpr int threads() const { return 32 * slice_warps() * slices; }

  /// Many tokens and eight warps, for an SM that holds only one CTA.
  constexpr bool is_large() const { return tokens == 128 && threads() == max_threads; }

  /// The limit from registers. Turing's shared memory holds only one CTA of eight warps.
  constexpr int get_ctas_per_sm(int capability) const {
    return capability < 80 && threads() == max_threads ? 1 : max_ctas_per_sm;
  }

  /// The tokens that the epilogue stages in shared memory at a time.
  constexpr int staged_tokens() const { return std::min(tokens, 32); }
  /// Whether all tokens are staged at once and span whole scale blocks, as a transposed output
  /// needs.
  constexpr bool supports_transposed_output() const { return tokens == 32; }
  constexpr int accumulator_pitch() const { return channels + 4; }
  /// Shared memory holds a header, the epilogue's terms and the pipeline, which the epilogue
  /// reuses.
  constexpr int pipeline_offset() const {
    return round_up(header_bytes + 64 + 8 * tokens + 12 * channels, 128);
  }
  constexpr int accumulator_bytes() const {
    return 4 * std::max(staged_tokens() * accumulator_pitch(), (slices - 1) * tokens * channels);
  }
  bool operator==(const Tiling&) const = default;
};

// In tiles of 128 tokens, square warp tiles read the least from shared memory, and the
// others decode each weight once.
inline constexpr auto tilings = std::to_array<Tiling>({
    {16, 32, 16, 32, 8, 2},
    {32, 64, 32, 32, 4, 1},
    {64, 64, 64, 32, 4, 1},
    {64, 128, 64, 32, 2, 1},
    {128, 128, 64, 64, 1, 2},
    {128, 128, 128, 32, 1, 2},
    {128, 128, 128, 32, 2, 1},
    {128, 256, 64, 64, 1, 1},
});

/// What a mainloop multiplies.
struct Arithmetic {
  Type math;  ///< Of the activations in shared memory.
  Type weights;
  ScalePlacement scale_placement = ScalePlacement::epilogue;
  Type scales = Type::none;  ///< For the decoder and promotion. An operand may lack them.

  constexpr bool decodes_scales() const { return scale_placement == ScalePlacement::decoder; }
  constexpr bool promotes() const { return scale_placement == ScalePlacement::promotion; }
  constexpr bool has_groups() const { return scale_placement == ScalePlacement::groups; }
  constexpr bool accumulates_integers() const {
    return is_integer_code(math) && scale_placement == ScalePlacement::epilogue;
  }
  /// Whether 4-bit weights are decoded for an 8-bit instruction.
  constexpr bool decodes_to_bytes() const { return info(math).bits == 8 && math != weights; }
  constexpr bool has_fp4_weights() const {
    return is_float_code(weights) && info(weights).bits == 4;
  }
  /// Whether the decoder applies NVFP4's scales, rather than MX's.
  constexpr bool has_fp8_scales() const { return is_fp8(scales); }
  /// How many instructions one load of weights serves.
  constexpr int width_ratio() const { return info(math).bits / info(weights).bits; }
  /// The K under one scale, and under one 32-bit word of scales.
  constexpr int scale_block() const {
    return promotes() ? promotion_k : (has_fp8_scales() ? formats::nvfp4 : formats::mxfp4).block_k;
  }
  constexpr int word_k() const { return promotes() ? scale_block() : 4 * scale_block(); }
  constexpr bool operator==(const Arithmetic&) const = default;
};

inline constexpr std::array arithmetics{
    Arithmetic{Type::i8, Type::i8},
    Arithmetic{Type::i8, Type::i8, ScalePlacement::promotion, Type::f32},
    Arithmetic{Type::e4m3, Type::e4m3, ScalePlacement::promotion, Type::f32},
    Arithmetic{Type::i8, Type::i4, ScalePlacement::groups},
    Arithmetic{Type::f16, Type::f16},
    Arithmetic{Type::f16, Type::i8},
    Arithmetic{Type::f16, Type::i8, ScalePlacement::groups},
    Arithmetic{Type::f16, Type::i4, ScalePlacement::groups},
    Arithmetic{Type::f16, Type::e4m3, ScalePlacement::decoder, Type::ue8m0},
    Arithmetic{Type::f16, Type::e2m1, ScalePlacement::decoder, Type::e4m3},
    Arithmetic{Type::f16, Type::e2m1, ScalePlacement::decoder, Type::ue8m0},
    Arithmetic{Type::bf16, Type::bf16},
    Arithmetic{Type::bf16, Type::i8},
    Arithmetic{Type::bf16, Type::i8, ScalePlacement::groups},
    Arithmetic{Type::bf16, Type::i4, ScalePlacement::groups},
    Arithmetic{Type::bf16, Type::e4m3, ScalePlacement::promotion, Type::f32},
    Arithmetic{Type::bf16, Type::e4m3, ScalePlacement::decoder, Type::ue8m0},
    Arithmetic{Type::bf16, Type::e2m1, ScalePlacement::decoder, Type::e4m3},
    Arithmetic{Type::bf16, Type::e2m1, ScalePlacement::decoder, Type::ue8m0},
};

/// An operand's part of a stage. The 16-byte chunks of each 128 bytes are swizzled, so that the
/// rows which a warp reads together lie in distinct banks.
struct SmemLayout {
  int rows;
  int row_bytes;
  bool weights;  ///< A warp reads every fourth row of weights, and adjacent rows of tokens.

  constexpr int bytes() const { return rows * row_bytes; }
  constexpr int offset(unsigned row, unsigned byte) const {
    const unsigned key = weights ? row / 4 % 8 : row % 4 * 2 + row / 4 % 2;
    return int((row * row_bytes + byte) ^ key * 16);
  }
  /// Adds to the row and byte of the offset `start`, which must have none of the added bits set.
  constexpr int advance(int start, int row, int byte) const {
    constexpr int swizzled = 0x70;
    return (start ^ (offset(row, byte) & swizzled)) + (offset(row, byte) & ~swizzled);
  }
};

struct Config : Tiling, Arithmetic {
  int capability;  ///< The compute capability that the code is compiled for.

  /// Whether the registry has this pair of tiling and arithmetic, for any GPU.
  constexpr bool is_registered() const {
    // With wider weights, this tile would be bound by L2 bandwidth.
    if (tokens == 64 && channels == 64) return has_fp4_weights();
    if (is_large()) return slices > 1 ? has_fp4_weights() : accumulates_integers();
    // The largest tiles leave no registers for a second set of accumulators.
    if (promotes() || has_groups()) return slices > 1;
    return slices > 1 || (width_ratio() > 1) == (warp_tokens == tokens);
  }
  constexpr bool is_compiled() const {
    if (!is_registered()) return false;
    // Turing has no bf16 instruction, less shared memory, and copies that take registers.
    if (capability < 80)
      return math != Type::bf16 && warp_tokens <= 64 && !is_large() && shared_bytes(2) <= 64 << 10;
    // From sm89 on, one instruction decodes FP8, so a pass over the activations would not pay.
    if (promotes() && width_ratio() > 1) return capability < 89;
    // Later GPUs have kernels of their own for large problems.
    if (is_large()) return capability < 90;
    // The code for sm100 and sm103 would spill registers.
    return warp_tokens <= 64 || capability / 10 != 10;
  }
  /// Whether a warp loads fragments one MMA step ahead, so that its MMAs continue across the
  /// barrier. Narrow tiles have enough warps without, and the others no spare registers or stages.
  constexpr bool prefetches_fragments() const {
    return warp_tokens == 64 && !is_fp8(weights) && !promotes() && !has_groups() &&
           (capability >= 80 || warp_channels == 32);
  }
  constexpr bool has_fp8_instruction() const { return capability == 89 || capability >= 120; }

  /// The bytes of each token that a warp multiplies in one step.
  constexpr int warp_bytes() const {
    if (capability < 80) return std::max(64, instruction_bytes * width_ratio());
    return width_ratio() == 1 || decodes_to_bytes() ? 64 : 128;
  }
  constexpr int warp_k() const { return warp_bytes() * 8 / info(math).bits; }
  constexpr int tile_k() const { return slices * warp_k(); }
  constexpr TileShape tile() const { return {tokens, channels, tile_k()}; }

  // A stage holds the weights, the activations, and then the scales of each as [word][row].
  constexpr SmemLayout weight_layout() const {
    return {channels, slices * warp_bytes() / width_ratio(), true};
  }
  constexpr SmemLayout token_layout() const { return {tokens, slices * warp_bytes(), false}; }
  constexpr int scale_words() const {
    return scales == Type::none ? 0 : ceil_div(tile_k(), word_k());
  }
  constexpr int channel_scales_offset() const {
    return weight_layout().bytes() + token_layout().bytes();
  }
  constexpr int token_scales_offset() const {
    return channel_scales_offset() + 4 * scale_words() * channels;
  }
  /// Integer groups have entries instead, as [block of K][four channels]: 16 bytes of scales each,
  /// and then 4 bytes of zero points each.
  constexpr int group_entries() const { return tile_k() / group_block_k * channels / 4; }
  constexpr int zero_points_offset() const {
    return channel_scales_offset() + 16 * group_entries();
  }
  constexpr int stage_bytes() const {
    if (has_groups()) return round_up(zero_points_offset() + 4 * group_entries(), 128);
    return round_up(token_scales_offset() + (promotes() ? 4 * scale_words() * tokens : 0), 128);
  }
  constexpr int shared_bytes(int stages) const {
    return pipeline_offset() + std::max(stages * stage_bytes(), accumulator_bytes());
  }
};

}  // namespace quantgemm::cuda::mma
