// The small-M kernel. A CTA owns up to 64 channels and 16 tokens, and its warps split K. Each warp
// has a `cp.async` pipeline of its own, so the mainloop has no barrier, and the partial sums meet
// in shared memory in a fixed order, so there is no workspace, cluster or atomic operation.
#pragma once

#include "cuda/common/collectives.cuh"
#include "cuda/common/rematerialization.cuh"
#include "cuda/common/runtime.hpp"
#include "cuda/epilogue/smem_epilogue.cuh"
#include "cuda/quantize/resident_rows.cuh"
#include "cuda/streaming/byte_fragments.cuh"

namespace quantgemm::cuda::streaming {

template <Config c>
using WeightDecoder =
    std::conditional_t<c.multiplies_bytes(), Int4ByteDecoder<c>,
                       std::conditional_t<c.decodes_integers(), Int4Decoder<c>, Fp4Decoder<c>>>;

/// Through a shuffle, the compiler knows that `value` is the same in all lanes.
__device__ __forceinline__ int make_uniform(int value) { return __shfl_sync(~0U, value, 0); }

/// Opaque to the compiler, which would otherwise compute all that follows from it before the loop
/// over tiles, and spill it.
__device__ __forceinline__ unsigned get_lane() {
  return unsigned(prevent_rematerialization(threadIdx.x)) % warp_size;
}

/// One CTA's work on one tile. Without `has_terms`, the epilogue is `Params::scaled_output`.
template <Config c, bool has_terms>
class TileWorker {
 public:
  __device__ __forceinline__ TileWorker(const Params& params, const Tile& tile, int warp)
      : params_(params),
        launch_(params.launch),
        warp_(warp),
        pipeline_(get_shared_base() + c.header_bytes() + warp * launch_.layout.warp_bytes),
        tile_{make_uniform(tile.batch),
              make_uniform(tile.token),
              make_uniform(tile.channel),
              make_uniform(min(c.tokens(), tile.token_end - tile.token)),
              make_uniform(min(launch_.tile_channels, launch_.n - tile.channel)),
              warp * tile_k,
              get_lane()},
        weight_loader_(params, tile_),
        activation_loader_(params, tile_) {
    if (threadIdx.x == blockDim.x - 1) get_header().tile = tile;
    __syncwarp();
  }

  /// With `waits`, the PDL wait follows the first loads of weights.
  __device__ __forceinline__ void run(bool waits) {
    for_each_stage([&](int stage, int k) {
      if (k < launch_.k) weight_loader_.load_next(params_, stage, k);
    });
    const bool loads_terms = has_terms && is_last_warp();
    if (loads_terms) describe_output();
    if (loads_terms && params_.early_terms) load_terms();
    float global_scale = 1;
    if (!has_terms && c.decoder == Decoder::nvfp4 && params_.global_scale != nullptr)
      global_scale = params_.global_scale[tile_.batch * params_.global_scale_stride];
    if constexpr (c.fuses_prologue) {
      quantize_rows();
    } else if (waits) {
      wait_grid_dependency();
    }
    if (!has_terms && !c.fuses_prologue && params_.token_scales && is_last_warp())
      copy_token_scales();
    for_each_stage([&](int stage, int k) {
      if (!c.fuses_prologue && k < launch_.k) activation_loader_.load_next(params_, stage, k);
      commit_async_copies();
    });
    // Only now, so that the next kernel's CTAs find this kernel's alone on the SMs and spread
    // evenly.
    launch_dependent_grids();
    if (loads_terms && !params_.early_terms) load_terms();
    if constexpr (c.fuses_prologue) {
      __syncthreads();
      if (is_last_warp() && tile_.lane < tile_.tokens)
        get_header().terms.token_scale[tile_.lane] = shared_at<float>(
            get_resident_rows() + ResidentRowLayout::token_scales_offset + 4 * tile_.lane);
    }

    // A warp hides the latency of a dependent MMA behind its other fragments, which a branch inside
    // the mainloop would prevent.
    launch_.tile_channels == c.channels() ? run_mainloop<c.row_fragments>()
                                          : run_mainloop<c.row_fragments - 1>();
    __syncthreads();
    has_terms ? store_with_terms() : store_scaled(global_scale);
  }

 private:
  using Terms = TileTerms<c.tokens(), c.channels()>;

  /// What the epilogue needs, so that no register holds it during the mainloop. The last warp,
  /// which has the fewest k-steps, writes it.
  struct Header {
    Tile tile;
    Terms terms;
  };
  static_assert(sizeof(Header) <= c.header_bytes());

  __device__ __forceinline__ static Header& get_header() {
    return shared_at<Header>(get_shared_base());
  }
  __device__ __forceinline__ bool is_last_warp() const { return warp_ == launch_.warps - 1; }

  /// Visits each pipeline stage with the k-step that first fills it.
  __device__ __forceinline__ void for_each_stage(const auto& visit) const {
#pragma unroll
    for (int i = 0; i < stage_count; ++i) {
      visit(pipeline_ + i * launch_.layout.stage_bytes, tile_.first_k + i * launch_.k_stride);
    }
  }

  __device__ __forceinline__ void describe_output() const {
    Header& header = get_header();
    TileOutput output = Terms::describe_output(params_.op, header.tile);
    output.channels = tile_.channels;
    if (tile_.lane == 0) header.terms.output = output;
    if (!params_.early_terms)
      Terms::prefetch(params_.epilogue, params_.op, header.tile, tile_.lane);
    __syncwarp();
  }

  __device__ __forceinline__ void load_terms() const {
    Header& header = get_header();
    header.terms.template load<warp_size>(params_.epilogue, header.tile, tile_.tokens,
                                          tile_.channels, false, tile_.lane);
    __syncwarp();
  }

  __device__ __forceinline__ int get_resident_rows() const {
    return get_shared_base() + launch_.layout.pipelines_end;
  }

  __device__ __forceinline__ void quantize_rows() const {
    constexpr Type element = c.multiplies_bytes() ? Type::i8 : Type::e4m3;
    const ResidentRowParams& rows = params_.resident_rows;
    quantize_resident_rows<element, c.math>(
        rows, {get_resident_rows(), warp_, launch_.warps, tile_.lane, 0, rows.layout.slabs},
        [] { __syncthreads(); });
  }

  /// The address of the activations of the k-step at `k`.
  __device__ __forceinline__ int get_tokens(int stage, int k) const {
    static_assert(tile_k == resident_slab_k);
    if constexpr (!c.fuses_prologue) return stage + SharedLayout::get_activations_offset(c);
    return get_resident_rows() + ResidentRowLayout::values_offset +
           unsigned(k) / tile_k * params_.resident_rows.layout.slab_bytes;
  }

  /// They arrive with the warp's first k-step.
  __device__ __forceinline__ void copy_token_scales() const {
    AsyncCopy<float>().start(
        int(__cvta_generic_to_shared(get_header().terms.token_scale)) + 4 * tile_.lane,
        params_.token_scales.get_address(tile_.batch, tile_.token + tile_.lane),
        tile_.lane < tile_.tokens);
  }

  template <int rows>
  __device__ __forceinline__ void run_mainloop() {
    using Operands =
        std::conditional_t<c.multiplies_bytes(), ByteOperands<c, rows>, StepOperands<c, rows>>;
    const OperandOffsets<c> offsets = Operands::get_offsets(launch_.layout, tile_);
    RowAccumulators<c> accumulators[rows] = {};
    int stage = pipeline_;
#pragma unroll 1
    for (int k = tile_.first_k; k < launch_.k; k += launch_.k_stride) {
      wait_async_copies<stage_count - 1>();
      __syncwarp();
      Operands operands;
      operands.load(stage, get_tokens(stage, k), offsets);
      WeightDecoder<c> decoder;
      decoder.load_scales(params_, stage, tile_.lane);

      // The stage is in registers, so it refills while they are multiplied.
      __syncwarp();
      const int next_k = k + stage_count * launch_.k_stride;
      if (next_k < launch_.k) {
        weight_loader_.load_next(params_, stage, next_k);
        if (!c.fuses_prologue) activation_loader_.load_next(params_, stage, next_k);
      }
      commit_async_copies();
      stage = stage == pipeline_ ? stage + launch_.layout.stage_bytes : pipeline_;
      decoder.multiply(accumulators, operands, tile_.lane);
    }
    store_partials(accumulators);
  }

  template <int rows>
  __device__ __forceinline__ void store_partials(
      const RowAccumulators<c> (&accumulators)[rows]) const {
    const int first_token = tile_.lane % 4 * 2;
    // nvcc 13.0's optimizer does not terminate if it can see how this address is formed.
    const int origin = prevent_rematerialization(
        pipeline_ + 4 * (first_token * c.accumulator_pitch() + tile_.lane / 4));
#pragma unroll
    for (int i = 0; i < 2 * c.column_fragments; ++i) {
      const int token = i / 2 * mma_columns + i % 2;
      if (token >= tile_.tokens - first_token) break;
#pragma unroll
      for (int j = 0; j < 2 * rows; ++j)
        shared_at<float>(origin + 4 * (token * c.accumulator_pitch() + 8 * j)) =
            accumulators[j / 2][i / 2][j % 2 * 2 + i % 2];
    }
  }

  /// Adds the vector at `address` in the first warp's partial sums to those of the other warps.
  __device__ __forceinline__ Vec4<float> sum_partials(int address) const {
    constexpr int batch = 4;
    Vec4<float> total{};
#pragma unroll 2
    for (int first = 0; first < launch_.warps; first += batch) {
      Vec4<float> partials[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i, address += launch_.layout.warp_bytes) {
        if (first + i < launch_.warps) partials[i] = shared_at<Vec4<float>>(address);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total.values[i] += partials[0].values[i] + partials[1].values[i] +
                           (partials[2].values[i] + partials[3].values[i]);
    }
    return total;
  }

  /// Calls `finish(first, token, channel, address)` for the vectors of four channels that this
  /// thread owns. A warp takes 32 vectors at a time, from `first` on.
  __device__ __forceinline__ void for_each_vector(const auto& finish) const {
#pragma unroll 1
    for (int first = warp_ * warp_size; first < tile_.tokens * row_vectors; first += blockDim.x) {
      const int token = (first + tile_.lane) / row_vectors;
      const int channel = tile_.lane % row_vectors * 4;
      finish(first, token, channel,
             get_shared_base() + c.header_bytes() + 4 * (token * c.accumulator_pitch() + channel));
    }
  }

  __device__ __forceinline__ void store_scaled(float global_scale) const {
    const ByteView& output = params_.scaled_output;
    const Tile tile = get_header().tile;
    const float scale = (params_.global_divides ? 1 / global_scale : global_scale) * params_.alpha;
    for_each_vector([&](int /*first*/, int token, int channel, int address) {
      if (token >= tile_.tokens || channel >= tile_.channels) return;
      Vec4<float> results = sum_partials(address);
      const float token_scale =
          c.fuses_prologue || params_.token_scales ? get_header().terms.token_scale[token] : 1;
#pragma unroll
      for (float& value : results.values)
        value = apply_epilogue<float>({value, {token_scale}, {scale}});
      store_float_vector(
          output.data + tile.batch * output.batch_bytes + (tile.token + token) * output.row_bytes,
          tile.channel + channel, params_.output_type, results);
    });
  }

  __device__ __forceinline__ void store_with_terms() const {
    const Header& header = get_header();
    for_each_vector([&](int first, int token, int /*channel*/, int address) {
      if (token < tile_.tokens) shared_at<Vec4<float>>(address) = sum_partials(address);
      // A gated activation reads the vectors of adjacent lanes.
      __syncwarp();
      store_tile<c.accumulator_pitch(), warp_size>(
          params_.op, header.tile, header.terms,
          &shared_at<float>(get_shared_base() + c.header_bytes()),
          {first, min(first + warp_size, tile_.tokens * row_vectors)}, tile_.lane);
    });
  }

  static constexpr int row_vectors = c.channels() / 4;

  const Params& params_;
  const LaunchConfig& launch_;
  int warp_;
  int pipeline_;
  WarpTile tile_;
  WeightLoader<c> weight_loader_;
  ActivationLoader<c> activation_loader_;
};

/// The table of segments, which is empty for a dense problem. The volatile `asm` makes each call
/// compute it again, since registers are scarce in the mainloop between two calls.
__device__ __forceinline__ GroupTable get_group_table(const Params& params) {
  int offset = params.launch.layout.pipelines_end;
  asm volatile("" : "+r"(offset));
  return {params.launch.lists_segments ? &shared_at<Segment>(get_shared_base() + offset)
                                       : params.segments};
}

__device__ __forceinline__ void list_segments(const Params& params) {
  const GroupTable table{
      &shared_at<Segment>(get_shared_base() + params.launch.layout.pipelines_end)};
  const auto list_as = [&](Grouping kind) {
    ListSegmentsOp::list(WarpCollective{}, params.launch.scheduler, params.groups.as(kind), table);
  };
  params.groups.kind() == Grouping::offsets ? list_as(Grouping::offsets)
                                            : list_as(Grouping::masked);
}

__device__ __forceinline__ uint32_t count_units(const Params& params) {
  const LaunchConfig& launch = params.launch;
  return launch.has_direct_tiles ? gridDim.x
                                 : make_uniform(launch.scheduler.units(get_group_table(params)));
}

template <Config c, bool has_terms>
__device__ __forceinline__ void run_cta(const Params& params) {
  const LaunchConfig& launch = params.launch;
  if (!params.early_weights) wait_grid_dependency();
  if (__builtin_expect(launch.lists_segments, false)) {
    if (make_uniform(threadIdx.x / warp_size) == 0) list_segments(params);
    __syncthreads();
  }
  // A CTA without work must still outlast the previous kernel, which later kernels rely on.
  if (blockIdx.x >= count_units(params)) return wait_grid_dependency();
#pragma unroll 1
  for (uint32_t unit = blockIdx.x;;) {
    const Tile tile = __builtin_expect(launch.has_direct_tiles, true)
                          ? Tile{0, 0, int(unit) * launch.tile_channels, launch.m}
                          : launch.scheduler.tile(unit, 0, get_group_table(params));
    TileWorker<c, has_terms>(params, tile, make_uniform(threadIdx.x / warp_size))
        .run(params.early_weights && unit == blockIdx.x);
    unit += gridDim.x;
    if (unit >= count_units(params)) break;
    __syncthreads();
  }
}

// nvcc cannot pass a struct as a kernel's template argument.
template <Decoder decoder, Type math, int rows, int columns, bool fuses_prologue, bool has_terms>
__global__
__maxnreg__((Config{decoder, math, rows, columns}.max_registers())) void streaming_kernel(
    const __grid_constant__ Params params) {
  if constexpr (compiled_capability >= min_capability)
    run_cta<Config{decoder, math, rows, columns, fuses_prologue}, has_terms>(params);
}

template <Decoder decoder, Type math, bool fuses_prologue = false>
void add_instances(std::vector<Instance>& instances) {
  const auto add_instance = [&]<int rows, int columns>() {
    instances.push_back({{decoder, math, rows, columns, fuses_prologue},
                         streaming_kernel<decoder, math, rows, columns, fuses_prologue, false>,
                         streaming_kernel<decoder, math, rows, columns, fuses_prologue, true>});
  };
  add_instance.template operator()<2, 1>();
  add_instance.template operator()<4, 1>();
  if constexpr (!fuses_prologue) {
    add_instance.template operator()<2, 2>();
    add_instance.template operator()<4, 2>();
  }
}

}  // namespace quantgemm::cuda::streaming
