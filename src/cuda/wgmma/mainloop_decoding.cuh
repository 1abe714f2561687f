// The mainloop that decodes weights in registers while the previous ones are being multiplied.
#pragma once

#include "cuda/wgmma/block_decoder.cuh"
#include "cuda/wgmma/group_decoder.cuh"

namespace quantgemm::cuda::wgmma {

template <int columns, class T, int count>
__device__ __forceinline__ auto& get_first_columns(T (&accumulators)[count]) {
  return reinterpret_cast<T(&)[columns / 2]>(accumulators);
}

/// Runs a tile's steps with instructions of `columns`. A pass is two batches of instructions, and
/// each is decoded while the one before it runs. No instruction is in flight between two steps:
/// ptxas would reserve its operand registers for the whole kernel, in each instantiation.
template <class Decoder, int columns, Config c>
__device__ __forceinline__ void decode_steps(Accumulators<c>& accumulators, Consumer<c>& consumer,
                                             const Tile& tile, const Params& params) {
  using Pass = PassShape<c>;
  static_assert(c.row_blocks == 1);
  constexpr int batch_chunks = Pass::chunks / 2;
  constexpr int batches = 2 * Pass::per_stage;
  constexpr int slab_bytes = c.activation_layout().slab_bytes();
  Decoder decoder(consumer, tile, params);
  uint32_t fragments[2][2 * batch_chunks][4];
  const auto decode_batch = [&](int step, int batch) {
    if (batch == 0) consumer.stage.wait_full();
    if (batch % 2 == 0) decoder.load_pass(consumer.stage, batch / 2, tile.first_step + step);
#pragma unroll
    for (int chunk = 0; chunk < batch_chunks; ++chunk) {
      decoder.decode_chunk(batch % 2 * batch_chunks + chunk, fragments[batch % 2][2 * chunk],
                           fragments[batch % 2][2 * chunk + 1]);
    }
  };
  int step = consumer.slice();
  if constexpr (c.slices > 1) {
    consumer.stage.advance(step);
    clear_registers(accumulators);
    if (step >= tile.steps) return;
  }
  fence_operands(accumulators);
  decode_batch(step, 0);
#pragma unroll 1
  do {
#pragma unroll
    for (int batch = 0; batch < batches; ++batch) {
      if (batch > 0) decode_batch(step, batch);
      fence_operands(fragments[batch % 2]);
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < 2 * batch_chunks; ++i) {
        const int byte = (batch * 2 * batch_chunks + i) * instruction_bytes;
        issue_wgmma<c.mma>(
            get_first_columns<columns>(accumulators[0]), fragments[batch % 2][i],
            consumer.stage.column_operand().encode(byte / 128 * slab_bytes + byte % 128),
            c.slices > 1 || step > 0 || byte > 0);
      }
      cute::warpgroup_commit_batch();
      if (batch > 0) cute::warpgroup_wait<1>();
    }
    consumer.fence_stage_accesses();
    const int finished_stage = consumer.stage.index();
    consumer.stage.advance(c.slices);
    step += c.slices;
    if (step < tile.steps) decode_batch(step, 0);
    cute::warpgroup_wait<0>();
    consumer.release_stage(finished_stage);
  } while (step < tile.steps);
  fence_operands(accumulators);
}

/// Calls `run.operator()<columns>()` for the narrowest instruction that covers the tile's tokens.
template <Config c, int parts = max_token_parts>
__device__ __forceinline__ void with_narrowest_columns(const Tile& tile, const auto& run) {
  constexpr int part = c.columns / max_token_parts;
  if constexpr (c.narrows() && parts > 1) {
    if (__shfl_sync(~0U, tile.token_end - tile.token, 0) <= (parts - 1) * part)
      return with_narrowest_columns<c, parts - 1>(tile, run);
  }
  run.template operator()<c.narrows() ? parts * part : c.columns>();
}

template <class Decoder, Config c>
__device__ __forceinline__ void decode_narrowed_steps(Accumulators<c>& accumulators,
                                                      Consumer<c>& consumer, const Tile& tile,
                                                      const Params& params) {
  with_narrowest_columns<c>(tile, [&]<int columns>() __attribute__((always_inline)) {
    decode_steps<Decoder, columns>(accumulators, consumer, tile, params);
  });
}

/// Selects the decoder's variant. Only those for common prepared weights are compiled in narrower
/// forms.
template <Config c>
__device__ __forceinline__ void run_decoding_mainloop(Accumulators<c>& accumulators,
                                                      Consumer<c>& consumer, const Tile& tile,
                                                      const Params& params) {
  static_assert(c.swapped && c.scaling == ScalePlacement::decoder);
  if constexpr (c.decoder.has_integer_groups()) {
    using enum ScaleArithmetic;
    const ScaleArithmetic arithmetic =
        select_scale_arithmetic(c.decoder.element, params.op.b.format.scale, c.mma);
    if (arithmetic == direct)
      return decode_narrowed_steps<GroupDecoder<c, direct>>(accumulators, consumer, tile, params);
    if constexpr (c.mma != Type::f16) {
      if (arithmetic == split)
        return decode_narrowed_steps<GroupDecoder<c, split>>(accumulators, consumer, tile, params);
    }

    decode_steps<GroupDecoder<c, fp32>, c.columns>(accumulators, consumer, tile, params);
  } else {
    const Preparation& preparation = params.op.b.preparation;
    constexpr bool usually_folded = c.decoder.is_fp4() && c.folds_gain({.fits_f16 = true});
    if (c.decoder.block_k < chunk_k && !preparation.packed) {
      decode_steps<BlockDecoder<c, true, true>, c.columns>(accumulators, consumer, tile, params);
    } else if (usually_folded && !Config(c).folds_gain(preparation)) {
      decode_steps<BlockDecoder<c, false, false>, c.columns>(accumulators, consumer, tile, params);
    } else {
      decode_narrowed_steps<BlockDecoder<c, false, usually_folded>>(accumulators, consumer, tile,
                                                                    params);
    }
  }
}

}  // namespace quantgemm::cuda::wgmma
