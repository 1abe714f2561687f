// The small-M kernel for 4-bit weights: its compile-time options and its shared memory layout.
#pragma once

#include "format/access.hpp"

namespace quantgemm::cuda::streaming {

inline constexpr int tile_k = 128;
inline constexpr int chunk_count = tile_k / packing_group;
inline constexpr int mma_rows = 16;
inline constexpr int mma_columns = 8;
inline constexpr int max_warps = 16;
/// A third k-step is in registers. More stages, or prefetches into L2, measured no faster.
inline constexpr int stage_count = 2;
/// Turing has neither `cp.async` nor bf16 tensor cores.
inline constexpr int min_capability = 80;
/// The weights of `mma_rows` channels over `tile_k`.
inline constexpr int fragment_bytes = mma_rows * tile_k / 2;

enum class Decoder : std::uint8_t {
  int4,         ///< INT4 whose groups span whole k-steps.
  int4_chunks,  ///< INT4 with a scale for each 32 of K.
  nvfp4,
  mxfp4,
};

struct Config {
  Decoder decoder;
  Type math;  ///< f16 or bf16, or INT8 for `Decoder::int4`.
  /// Fragments of 16 channels in a CTA tile. A launch may leave out the last one.
  int row_fragments;
  int column_fragments;  ///< Of 8 tokens.
  /// The kernel quantizes the activations itself. See `ResidentRowQuantizer`.
  bool fuses_prologue = false;

  constexpr int channels() const { return row_fragments * mma_rows; }
  /// The channels whose scales one lane converts.
  constexpr int lane_channels() const { return channels() / 32; }
  constexpr int tokens() const { return column_fragments * mma_columns; }
  constexpr bool multiplies_bytes() const { return math == Type::i8; }
  /// One token's part of a pipeline stage.
  constexpr int token_bytes() const { return tile_k * info(math).bits / 8; }
  constexpr bool decodes_integers() const {
    return decoder == Decoder::int4 || decoder == Decoder::int4_chunks;
  }

  /// Integer groups take a slot for each scale along a k-step: 4 bytes of scale per channel, then
  /// 1 of zero point. FP4 takes 4 scales per channel from each 128x4 tile.
  constexpr int scale_slots() const {
    return decoder == Decoder::int4_chunks ? chunk_count : decoder == Decoder::nvfp4 ? 2 : 1;
  }
  constexpr int scale_slot_bytes() const { return channels() * (decodes_integers() ? 5 : 4); }

  /// The decoder yields weights times 2^-headroom, and the epilogue multiplies by the inverse.
  constexpr int headroom() const {
    if (multiplies_bytes()) return -4;
    if (decodes_integers()) return info(math).mantissa_bits - 1;
    return decoder == Decoder::nvfp4 ? 7 : math == Type::bf16 ? 16 : 0;
  }

  /// Padded so that a warp's writes of its accumulators fall on distinct banks.
  constexpr int accumulator_pitch() const { return channels() + 4; }
  /// The `Tile` and its `TileTerms`.
  constexpr int header_bytes() const { return round_up(64 + 8 * tokens() + 12 * channels(), 128); }
  /// What lets 16, 12 or 8 warps share an SM.
  constexpr int max_registers() const {
    const int size = row_fragments * column_fragments;
    return size > 4 ? 255 : size > 2 && decoder == Decoder::int4_chunks ? 168 : 128;
  }
};

/// Byte offsets in dynamic shared memory. After the header come the warps' pipelines, whose stages
/// each hold scales, activations and weights. A warp's partial accumulators later replace them.
struct SharedLayout {
  int weights_offset = 0;  ///< In a stage.
  int stage_bytes = 0;
  int warp_bytes = 0;
  int pipelines_end = 0;  ///< The CTA's own table of segments or its resident rows follow.

  SharedLayout() = default;
  constexpr SharedLayout(const Config& c, int channels, int tokens, int warps, int stages)
      : weights_offset(get_activations_offset(c) +
                       (c.fuses_prologue ? 0 : tokens * c.token_bytes())),
        stage_bytes(weights_offset + channels / mma_rows * fragment_bytes),
        warp_bytes(
            std::max(stages * stage_bytes, round_up(4 * tokens * c.accumulator_pitch(), 128))),
        pipelines_end(c.header_bytes() + warps * warp_bytes) {}

  static constexpr int get_activations_offset(const Config& c) {
    return round_up(c.scale_slots() * c.scale_slot_bytes(), 128);
  }
};

}  // namespace quantgemm::cuda::streaming
