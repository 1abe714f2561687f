// The compile-time description of a Hopper kernel, from which the planner and the kernel both
// derive sizes.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/common/scale_placement.hpp"
#include "format/access.hpp"
#include "gemm/scheduler.hpp"

namespace quantgemm::cuda::wgmma {

inline constexpr int warpgroup_threads = 128;
inline constexpr int block_rows = 64;  // The M of one wgmma instruction.
inline constexpr int max_stages = 16;
inline constexpr int max_token_parts = 4;
/// The K over which the tensor cores accumulate between two promotions.
inline constexpr int promotion_k = 128;
inline constexpr int coarse_columns = 32;

/// The weight format that a mainloop converts to the MMA type in registers.
struct WeightDecoder {
  Type element = Type::none;  ///< `none` if the tensor cores read the weights from shared memory.
  /// NVFP4 or MX scales. `none` for integer groups, whose scale type, group size and zero points
  /// are run-time values.
  Type scale = Type::none;
  int block_k = 0;

  constexpr Format format() const { return {element, scale, 1, block_k}; }
  constexpr bool has_integer_groups() const { return element != Type::none && scale == Type::none; }
  /// Whether the codes are nibbles in the order of `get_packed_index`.
  constexpr bool is_4bit() const { return info(element).bits == 4; }
  constexpr bool is_fp4() const { return is_4bit() && is_float_code(element); }
};

/// What a kernel computes, along independent axes.
struct Arithmetic {
  /// The tensor cores' operand type. Without a decoder, `supports_all_8bit_types` may add others.
  Type mma;
  ScalePlacement scaling = ScalePlacement::epilogue;
  WeightDecoder decoder = {};
  bool outliers = false;  ///< LLM.int8's outlier columns follow the mainloop, in 16 bits.
  /// The kernel quantizes the activations itself. See `ResidentRowQuantizer`.
  bool fuses_prologue = false;
};

/// An operand's part of a pipeline stage: slabs of rows, each at most one swizzle span wide.
struct OperandLayout {
  int rows;
  int row_bytes;

  constexpr int slab_row_bytes() const { return std::min(row_bytes, 128); }
  constexpr int slabs() const { return row_bytes / slab_row_bytes(); }
  constexpr int slab_bytes() const { return rows * slab_row_bytes(); }
  constexpr int bytes() const { return rows * row_bytes; }
};

/// How a launch paces its memory traffic.
struct Pacing {
  int early_interval;  ///< Cycles between the weight loads that precede the PDL wait.
  int trigger_lead;    ///< The PDL trigger comes this many loads before a CTA's last.
  /// Cycles between the stores of a tile that is not a CTA's last. All CTAs finish their tiles at
  /// once, and one burst of stores would delay the next tile's loads.
  int store_interval;
  bool evict_first;  ///< Weights that are read once should not evict the activations from L2.
};

struct Config : Arithmetic {
  /// Weights are the instruction's 64 rows, and tokens its columns, which go down to 8.
  bool swapped;
  int warpgroups;  ///< Consumers. One more is the producer.
  int row_blocks;  ///< Of 64 rows, for each warpgroup.
  int columns;
  int tile_k;  ///< Elements of K in a stage.
  /// Warpgroups that share the same rows and take alternate stages. They keep an SM busy decoding
  /// with a narrow tile, and narrow tiles balance better over the SMs.
  int slices = 1;

  constexpr bool decodes() const { return decoder.element != Type::none; }
  constexpr bool promotes() const { return scaling == ScalePlacement::promotion; }
  /// Whether 4-bit weights are decoded for an 8-bit instruction.
  constexpr bool decodes_to_bytes() const { return decodes() && promotes(); }
  /// Whether the stages have room for the FP32 block scales of both operands.
  constexpr bool takes_fp32_block_scales() const { return promotes() && !decodes(); }
  /// Whether the epilogue gets int32 accumulators.
  constexpr bool has_integer_accumulators() const {
    return is_integer_code(mma) && !promotes() && !outliers;
  }
  /// Whether consumers access the weights' stages through the generic proxy.
  constexpr bool loads_weights_to_registers() const { return decodes() || outliers; }

  constexpr int rows() const { return warpgroups / slices * row_blocks * block_rows; }
  constexpr int tokens() const { return swapped ? columns : rows(); }
  constexpr int channels() const { return swapped ? rows() : columns; }
  constexpr TileShape tile() const { return {tokens(), channels(), tile_k}; }
  constexpr int consumers() const { return warpgroups * warpgroup_threads; }
  constexpr int threads() const { return consumers() + warpgroup_threads; }

  /// A group's last tile loads only the non-empty parts of its tokens. A part, and half of one for
  /// multicast, is whole swizzle patterns of 8 rows.
  constexpr int token_parts() const {
    return tokens() % (16 * max_token_parts) == 0 && !outliers ? max_token_parts : 1;
  }
  /// Whether the instructions narrow to those parts too, which helps where they are the bottleneck.
  constexpr bool narrows() const { return decoder.is_4bit() && token_parts() > 1 && slices == 1; }

  /// Three of the promoting tiles are also compiled for INT8 and E5M2.
  constexpr bool supports_all_8bit_types() const {
    return columns == 16 || (rows() == columns && tile_k == promotion_k);
  }

  constexpr OperandLayout activation_layout() const {
    return {tokens(), tile_k * info(mma).bits / 8};
  }
  constexpr OperandLayout weight_layout() const {
    return {channels(), tile_k * info(decodes() ? decoder.element : mma).bits / 8};
  }
  constexpr int stage_bytes() const {
    return weight_layout().bytes() + activation_layout().bytes();
  }

  /// Columns that share an FP32 block scale take it from one coarse entry, of which there is one
  /// for each `coarse_columns`. Where the tile allows, gate and up channels have separate entries.
  constexpr bool pairs_coarse_entries() const {
    return !swapped && columns % (2 * coarse_columns) == 0;
  }
  constexpr int get_coarse_entry(int column) const {
    return pairs_coarse_entries() ? column / (2 * coarse_columns) * 2 + column / gate_run % 2
                                  : column / coarse_columns;
  }
  constexpr int get_coarse_column(int entry) const {
    return pairs_coarse_entries() ? entry / 2 * 2 * coarse_columns + entry % 2 * gate_run
                                  : entry * coarse_columns;
  }
  constexpr bool has_coarse_scales(const Format& format) const {
    if (pairs_coarse_entries()) return format.block_rows >= 2 * coarse_columns;
    return format.block_rows >= coarse_columns && columns % coarse_columns == 0 &&
           !format.gated_blocks;
  }

  /// The K of one 128x4 tile of byte scales, and how many such tiles a stage holds along K.
  constexpr int scale_tile_k() const { return scale_tile_columns * decoder.block_k; }
  constexpr int scale_tiles() const { return ceil_div(tile_k, scale_tile_k()); }
  /// Except for integer groups, where `GroupLayout` gives it at run time.
  constexpr int stage_scale_bytes() const {
    if (decoder.format().has_byte_scales()) return scale_tiles() * scale_tile_bytes;
    return takes_fp32_block_scales() ? tile_k / promotion_k * (rows() + columns) * 4 : 0;
  }

  /// Whether each lane, rather than one per warp, releases a stage of its own CTA. Either orders
  /// the lanes' shared memory loads, but compute-sanitizer's racecheck tracks only the first.
  constexpr bool releases_by_lane() const {
    return scaling != ScalePlacement::epilogue || outliers;
  }

  /// Whether the FP4 decoder's gain can be folded into the scales. MX scales span the whole
  /// exponent range, so they need a separate multiplication unless they are known to be moderate.
  constexpr bool folds_gain(const Preparation& preparation) const {
    return decoder.format().has_global_scale() || (mma == Type::bf16 && preparation.fits_f16);
  }
  /// The FP4 decoder yields weights times 2^-headroom, which keeps every code times its scale
  /// within the MMA type's range. The epilogue multiplies by 2^headroom.
  constexpr int get_headroom(bool folded) const {
    if (!decoder.is_fp4() || decodes_to_bytes()) return 0;
    return decoder.format().has_global_scale() ? 7 : mma == Type::f16 ? 0 : folded ? 16 : 2;
  }

  /// The staged epilogue, which ends in a TMA store, moves 16 columns at a time.
  constexpr bool can_stage_output() const { return columns % 16 == 0 && slices == 1; }
  /// Its forms beyond a plain 16-bit output are compiled only for the tiles of compute-bound GEMMs.
  constexpr bool can_stage_any_output() const {
    return can_stage_output() && rows() >= 128 && columns >= 64;
  }
  constexpr int store_chunks() const { return ceil_div(columns, 64); }
  constexpr int store_box_columns() const { return std::min(columns & -columns, 64); }
  /// A 32-bit output passes through the staging buffer in two rounds of this many chunks, which
  /// leaves as many pipeline stages as a 16-bit one.
  constexpr int chunks_per_round() const { return ceil_div(store_chunks(), 2); }
  /// The general staged epilogue transposes eight accumulators per thread at a time, as a subtile
  /// of the warpgroup's rows.
  constexpr int subtile_channels() const { return swapped ? block_rows : 32; }
  constexpr int subtile_tokens() const { return 8 * warpgroup_threads / subtile_channels(); }
  constexpr int subtile_pitch() const { return subtile_channels() + pitch_padding(); }
  constexpr int subtile_bytes() const { return subtile_tokens() * subtile_pitch() * 4; }
  /// For the epilogue that holds all of a tile's accumulators in shared memory.
  constexpr int accumulator_pitch() const { return channels() + pitch_padding(); }
  constexpr int accumulator_bytes() const { return tokens() * accumulator_pitch() * 4 * slices; }
  /// Avoids bank conflicts when a warp writes its accumulators.
  constexpr int pitch_padding() const { return swapped ? 4 : 8; }
  /// Barriers, the tile list and the epilogue terms.
  constexpr int header_bytes() const {
    return round_up(896 + 8 * tokens() + 12 * channels(), 1024);
  }

  constexpr int accumulators() const { return row_blocks * columns / 2; }
  /// Where weights are decoded to bytes, the columns whose partial sums have registers at a time.
  constexpr int partial_columns() const { return columns > 160 ? columns / 2 : columns; }
  constexpr int required_registers() const {
    if (decodes_to_bytes())
      return accumulators() + partial_columns() / 2 + (decoder.is_fp4() ? 72 : 56);
    const int partial_sums = promotes() ? tile_k / promotion_k * columns / 2 + 8 : 0;
    const int operands = !loads_weights_to_registers()
                             ? 48
                             : 32 * row_blocks + (decoder.has_integer_groups() ? 32 : 48);
    const int mainloop = accumulators() + partial_sums + operands;
    // An unswapped epilogue holds the scales and biases of 64 columns.
    return round_up(std::max(mainloop, !swapped && columns >= 64 ? 88 : 0), 8);
  }
  /// Decoding is bound by instruction issue, and gains from the highest occupancy.
  constexpr int max_ctas_per_sm() const {
    const int registers = decodes() ? required_registers() * consumers() + 40 * warpgroup_threads
                                    : required_registers() * threads();
    return std::clamp(65536 / registers, 1, 3);
  }
  constexpr int uniform_registers() const {
    return 65536 / (threads() * max_ctas_per_sm()) / 8 * 8;
  }
  /// Whether `setmaxnreg` moves registers from the producer warpgroup to the consumers.
  constexpr bool reallocates_registers() const {
    // With fewer, ptxas serializes the instructions of a mainloop that has several widths.
    if (narrows()) return true;
    return (warpgroups > 1 || decoder.is_4bit()) &&
           required_registers() > std::min(144, uniform_registers() - (decodes() ? 16 : 0));
  }
  /// Unused registers let the quantizer's CTAs be resident on the same SM.
  constexpr int launch_registers() const {
    return reallocates_registers() ? uniform_registers()
                                   : std::min(uniform_registers(), required_registers() + 16);
  }
  constexpr int producer_registers() const {
    return std::clamp(launch_registers() * (warpgroups + 1) - required_registers() * warpgroups, 40,
                      56);
  }
  constexpr int consumer_registers() const {
    return (launch_registers() * (warpgroups + 1) - producer_registers()) / warpgroups / 8 * 8;
  }
};

/// The scales and zero points of integer groups in a pipeline stage: one row of the tile's channels
/// for each group that the stage overlaps.
struct GroupLayout {
  int log2_group_size = 0;
  int groups = 0;
  int scale_row_bytes = 0;
  int zero_point_offset = 0;  ///< 0 without zero points.
  int transfer_bytes = 0;
  int stage_bytes = 0;

  GroupLayout() = default;
  /// The group size of `format` is a power of two, or covers all of `k`.
  constexpr GroupLayout(const Config& c, const Format& format, int64_t k)
      : log2_group_size(format.block_k == whole || format.block_k >= k
                            ? 30
                            : std::countr_zero(unsigned(format.block_k))),
        groups(std::max(1, c.tile_k >> log2_group_size)),
        scale_row_bytes(c.channels() * info(format.scale).bits / 8),
        zero_point_offset(format.has_zero_points() ? groups * scale_row_bytes : 0),
        transfer_bytes(groups * (scale_row_bytes + (format.has_zero_points() ? c.channels() : 0))),
        stage_bytes(round_up(transfer_bytes, 128)) {}
};

/// How the epilogue gets a tile to the output.
enum class StorePath : std::uint8_t {
  /// All accumulators go to shared memory, where split-K reduces them, and threads store the
  /// results. They alias the pipeline stages, so a CTA has one tile.
  buffered,
  /// Scales, bias and a sigmoid gate apply in registers. The results go to a staging buffer, from
  /// which TMA stores them during the next tile.
  staged,
  /// The same with a `c` of the output's 16-bit type, which TMA loads into the staging buffer. A
  /// call selects it instead of `staged_general` if its `c` is aligned.
  staged_residual,
  /// Staged, for any epilogue and output type, one subtile at a time.
  staged_general,
};

/// The format of the staging buffer.
struct StagingLayout {
  int output_bits = 16;   ///< Of an output element.
  int channel_bits = 16;  ///< Of output for each channel, which a gated activation halves.

  /// Otherwise boxes are spaced as for 16 bits, even if they are narrower.
  constexpr bool is_wide() const { return channel_bits > 16; }
  constexpr int get_buffer_bytes(const Config& c) const {
    return c.rows() * (is_wide() ? 4 * 64 * c.chunks_per_round() : 2 * c.columns);
  }
  /// A box is what one row block has in `store_box_columns`, with a row for each token.
  constexpr OperandLayout get_box_layout(const Config& c) const {
    return {c.swapped ? c.store_box_columns() : block_rows,
            (c.swapped ? block_rows : c.store_box_columns()) / 8 * channel_bits};
  }
};

}  // namespace quantgemm::cuda::wgmma
