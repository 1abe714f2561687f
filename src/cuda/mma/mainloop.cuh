// The tuned mainloop: a multistage pipeline in shared memory, with one barrier for each step of K.
#pragma once

#include "cuda/mma/copier.cuh"
#include "cuda/mma/group_accumulator.cuh"

namespace quantgemm::cuda::mma {

/// Accumulates in the MMA instructions over all of K.
template <Config c>
class PlainAccumulator {
 public:
  static constexpr Tiling t = c;

  __device__ __forceinline__ void add(const Fragments<t>& fragments,
                                      Accumulators<t, AccumulatorType<c.math>>& accumulators) {
    fragments.template accumulate_into<c.math>(accumulators);
  }
  __device__ void end_step(int /*stage*/,
                           Accumulators<t, AccumulatorType<c.math>>& /*accumulators*/) {}
};

/// Scales each step's partial accumulators and adds them in FP32, which also bounds the error of
/// the short FP8 accumulator.
template <Config c>
class PromotingAccumulator {
 public:
  static constexpr Tiling t = c;
  using P = ThreadCoordinates<t>;

  __device__ __forceinline__ void add(const Fragments<t>& fragments,
                                      Accumulators<t, float>& /*accumulators*/) {
    if constexpr (!is_fp8(c.math) || c.has_fp8_instruction()) {
      fragments.template accumulate_into<c.math>(partial_);
    } else {
      widen_fragments(fragments, 0).template accumulate_into<Type::f16>(partial_);
      widen_fragments(fragments, 1).template accumulate_into<Type::f16>(partial_);
    }
  }

  __device__ __forceinline__ void end_step(int stage, Accumulators<t, float>& accumulators) {
    stage += get_pipeline_address<t>();
    const int word = P::slice() * c.warp_k() / promotion_k;
    const float* channel_scales =
        &shared_at<float>(stage + c.channel_scales_offset()) + word * c.channels + P::channel(0, 0);
    const float* token_scales =
        &shared_at<float>(stage + c.token_scales_offset()) + word * c.tokens + P::token(0, 0);
    accumulators.for_each([&](int row, int column, int i) {
      const float2 channels =
          *reinterpret_cast<const float2*>(channel_scales + P::block_channel(row));
      const float2 tokens = *reinterpret_cast<const float2*>(token_scales + 8 * column);
      const float channel = i < 2 ? channels.x : channels.y;
      const float token = i % 2 == 0 ? tokens.x : tokens.y;
      float& sum = accumulators.values[row][column][i];
      sum = fmaf(float(partial_.values[row][column][i]) * channel, token, sum);
    });
    partial_ = {};
  }

 private:
  Accumulators<t, AccumulatorType<c.math>> partial_;
};

/// The thread's accumulators, with int32 ones as their bits. Other warps may still be reading the
/// pipeline on return.
template <Config c>
__device__ __forceinline__ Accumulators<Tiling(c), float> accumulate_tile(const GlobalTiles& tiles,
                                                                          int stages) {
  using Reader = FragmentReader<c>;
  // Wide tiles interleave their copies with the MMAs. Narrow ones are bound by memory instead.
  constexpr int parts = c.tokens < 64 || c.capability < 80 || c.decodes_to_bytes() ? 1
                        : c.has_groups() ? c.warp_k() / group_block_k
                                         : Reader::mma_steps - 1;
  StageCopier<c> copier(tiles, stages);
  StageFill fill{0, 0};
#pragma unroll 1
  for (; fill.step < stages - 1; ++fill.step, fill.stage += c.stage_bytes()) {
    copier.start(fill, 0, 1);
    copier.finish(fill);
    copier.gather(fill);
    commit_async_copies();
  }

  Accumulators<Tiling(c), std::conditional_t<c.accumulates_integers(), std::int32_t, float>>
      accumulators;
  std::conditional_t<c.has_groups(), GroupAccumulator<c>,
                     std::conditional_t<c.promotes(), PromotingAccumulator<c>, PlainAccumulator<c>>>
      accumulator;
  Reader reader(tiles.packed);
  const int last_stage = fill.stage;
  int stage = 0;
  const auto advance = [&] {
    fill = {stage, fill.step + 1};
    stage = stage == last_stage ? 0 : stage + c.stage_bytes();
  };
  if constexpr (c.prefetches_fragments()) {
    wait_pipeline_stages(stages - 2);
    __syncthreads();
    Fragments<Tiling(c)> current = reader.read(0, 0, 0);
#pragma unroll 1
    for (int step = 0; step < copier.steps(); ++step) {
      // A branch at the barrier would stall all warps at once. So the wait is always that of the
      // deepest pipeline, and an empty group replaces a missing stage.
      if (stages < max_stages) commit_async_copies();
      copier.gather(fill);
#pragma unroll
      for (int mma_step = 1; mma_step < Reader::mma_steps; ++mma_step) {
        const Fragments<Tiling(c)> next = reader.read(stage, step, mma_step);
        copier.start(fill, mma_step - 1, parts);
        accumulator.add(current, accumulators);
        current = next;
      }
      copier.finish(fill);
      commit_async_copies();
      wait_pipeline_stages(max_stages - 2);
      __syncthreads();
      advance();
      const Fragments<Tiling(c)> next = reader.read(stage, step + 1, 0);
      accumulator.add(current, accumulators);
      current = next;
    }
  } else {
#pragma unroll 1
    for (int step = 0; step < copier.steps(); ++step) {
      wait_pipeline_stages(stages - 2);
      __syncthreads();
      if constexpr (c.decodes_to_bytes()) {
        copier.start(fill, 0, parts);
        accumulator.add_step(reader, stage, accumulators);
      } else if constexpr (c.has_groups()) {
#pragma unroll
        for (int block = 0; block < GroupAccumulator<c>::block_count; ++block) {
          copier.start(fill, block, parts);
          accumulator.add_block(reader, stage, block, accumulators);
        }
      } else {
#pragma unroll
        for (int mma_step = 0; mma_step < Reader::mma_steps; ++mma_step) {
          const Fragments<Tiling(c)> current = reader.read(stage, step, mma_step);
          copier.start(fill, mma_step, parts);
          accumulator.add(current, accumulators);
        }
        accumulator.end_step(stage, accumulators);
      }
      copier.finish(fill);
      copier.gather(fill);
      commit_async_copies();
      advance();
    }
  }
  if constexpr (Reader::headroom > 0) {
    accumulators.for_each([&](int row, int column, int i) {
      accumulators.values[row][column][i] *= 1 << Reader::headroom;
    });
  }
  return accumulators.template bit_cast<float>();
}

}  // namespace quantgemm::cuda::mma
