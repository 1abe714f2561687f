// The mainloop that decodes weights for the 8-bit tensor cores, and promotes each stage's sums with
// the weights' scales. Each register instruction costs these tensor cores about a cycle, so wide
// tiles, which decode the least, are the fastest, and overlapping the phases gains nothing.
#pragma once

#include "cuda/wgmma/byte_decoders.cuh"
#include "cuda/wgmma/mainloop_decoding.cuh"

namespace quantgemm::cuda::wgmma {

/// Multiplies `fragments`, which are the stage's chunks from `first_chunk` on, by the columns from
/// `first_column` on, and adds the scaled sums. `finish()` runs under the last instructions, and
/// `release()` after them.
template <int columns, int first_column = 0, Config c, class Sum, int count, int chunks>
__device__ __forceinline__ void multiply_and_promote(Accumulators<c>& accumulators,
                                                     Sum (&partials)[count],
                                                     const Consumer<c>& consumer,
                                                     uint32_t (&fragments)[chunks][4],
                                                     int first_chunk, RowScales scales,
                                                     const auto& finish, const auto& release) {
  constexpr int width = 2 * count;
  constexpr bool is_last = first_column + width == columns;
  fence_operands(fragments);
  cute::warpgroup_arrive();
#pragma unroll
  for (int i = 0; i < chunks; ++i) {
    const int offset =
        first_column * c.activation_layout().row_bytes + (first_chunk + i) * instruction_bytes;
    issue_wgmma<c.mma>(partials, fragments[i], consumer.stage.column_operand().encode(offset),
                       i > 0);
  }
  cute::warpgroup_commit_batch();
  if constexpr (is_last) finish();
  cute::warpgroup_wait<0>();
  fence_operands(partials);
  if constexpr (is_last) release();
  float* sums = accumulators[0] + first_column / 2;
#pragma unroll
  for (int i = 0; i < width / 2; ++i)
    sums[i] = fmaf(float(partials[i]), scales[i / 2 % 2], sums[i]);
  if constexpr (!is_last)
    multiply_and_promote<columns, first_column + width>(accumulators, partials, consumer, fragments,
                                                        first_chunk, scales, finish, release);
}

/// Runs a tile's steps for its first `columns`.
template <class Decoder, int columns, Config c>
__device__ __forceinline__ void promote_decoded_steps(Accumulators<c>& accumulators,
                                                      Consumer<c>& consumer, const Tile& tile,
                                                      const Params& params) {
  static_assert(c.swapped && c.row_blocks == 1 && c.slices == 1 && c.tile_k == promotion_k);
  constexpr int chunks = c.tile_k / chunk_k;
  Decoder decoder(consumer, tile, params);
  // With an array for each instruction, ptxas would keep all of them in registers.
  constexpr int width = columns > c.partial_columns() ? columns / 2 : columns;
  std::conditional_t<c.mma == Type::i8, std::int32_t, float> partials[width / 2];
  consumer.stage.wait_full();
  decoder.load_stage(consumer.stage);
  int remaining = tile.steps;
#pragma unroll 1
  do {
    const int current = consumer.stage.index();
    const auto load_next_stage = [&] {
      consumer.fence_stage_accesses();
      consumer.stage.advance();
      if (remaining <= 1) return;
      consumer.stage.wait_full();
      decoder.load_stage(consumer.stage);
    };
    const auto release = [&] { consumer.release_stage(current); };
    if (decoder.has_one_scale()) [[likely]] {
      uint32_t fragments[chunks][4];
#pragma unroll
      for (int chunk = 0; chunk < chunks; ++chunk) decoder.decode_chunk(chunk, fragments[chunk]);
      multiply_and_promote<columns>(accumulators, partials, consumer, fragments, 0,
                                    decoder.get_scales(), load_next_stage, release);
      continue;
    }
#pragma unroll
    for (int chunk = 0; chunk < chunks; ++chunk) {
      uint32_t fragments[1][4];
      decoder.select_chunk(consumer.stage, chunk);
      decoder.decode_chunk(chunk, fragments[0]);
      multiply_and_promote<columns>(
          accumulators, partials, consumer, fragments, chunk, decoder.get_scales(), [] {}, [] {});
    }
    load_next_stage();
    release();
  } while (--remaining > 0);
  fence_operands(accumulators);
}

template <class Decoder, Config c>
__device__ __forceinline__ void run_narrowed_byte_mainloop(Accumulators<c>& accumulators,
                                                           Consumer<c>& consumer, const Tile& tile,
                                                           const Params& params) {
  with_narrowest_columns<c>(tile, [&]<int columns>() __attribute__((always_inline)) {
    promote_decoded_steps<Decoder, columns>(accumulators, consumer, tile, params);
  });
}

template <bool has_zero_points, Config c>
__device__ __forceinline__ void run_group_byte_mainloop(Accumulators<c>& accumulators,
                                                        Consumer<c>& consumer, const Tile& tile,
                                                        const Params& params) {
  params.group_layout.groups == 1
      ? run_narrowed_byte_mainloop<GroupByteDecoder<c, has_zero_points, true>>(
            accumulators, consumer, tile, params)
      : run_narrowed_byte_mainloop<GroupByteDecoder<c, has_zero_points, false>>(
            accumulators, consumer, tile, params);
}

template <Config c>
__device__ __forceinline__ void run_byte_decoding_mainloop(Accumulators<c>& accumulators,
                                                           Consumer<c>& consumer, const Tile& tile,
                                                           const Params& params) {
  clear_registers(accumulators);
  if constexpr (c.decoder.is_fp4()) {
    run_narrowed_byte_mainloop<MxByteDecoder<c>>(accumulators, consumer, tile, params);
  } else {
    if constexpr (c.mma == Type::i8) {
      if (params.group_layout.zero_point_offset != 0)
        return run_group_byte_mainloop<true>(accumulators, consumer, tile, params);
    }
    run_group_byte_mainloop<false>(accumulators, consumer, tile, params);
  }
}

}  // namespace quantgemm::cuda::wgmma
