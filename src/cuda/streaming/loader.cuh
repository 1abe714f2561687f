// One warp's copies from global to shared memory. Each loader walks the warp's k-steps with running
// pointers, since address arithmetic competes with the decoder for issue slots.
#pragma once

#include "cuda/common/mma_sync.cuh"
#include "cuda/common/vector_io.cuh"
#include "cuda/streaming/params.hpp"

namespace quantgemm::cuda::streaming {

/// If `predicate` holds, writes 16 bytes: zeros if `fills_zeros`, and otherwise those at `from`.
__device__ __forceinline__ void copy_or_fill(int to, const char* from, bool predicate,
                                             bool fills_zeros) {
  asm volatile(
      "{.reg .pred p, q; setp.ne.b32 p, %2, 0; setp.ne.b32 q, %3, 0;"
      " @p cp.async.cg.shared.global [%0], [%1], 16, q;}" ::"r"(to),
      "l"(from), "r"(int(predicate)), "r"(int(fills_zeros))
      : "memory");
}

/// A fragment is 16 rows of four 16-byte chunks, swizzled for `ldmatrix`.
__device__ __forceinline__ int get_chunk_offset(unsigned row, unsigned chunk) {
  return int(row * (tile_k / 2) + (chunk ^ (row / 2 % chunk_count)) * 16);
}

/// Swizzled too. With padded rows instead, each `cp.async` would straddle shared memory lines,
/// which costs a third of the speed at 16 tokens.
template <Config c>
__device__ __forceinline__ int get_token_offset(unsigned token, unsigned vector) {
  return int(token * c.token_bytes() + (vector ^ (token % 8)) * 16);
}

/// A warp's part of a tile. All but `lane` are uniform.
struct WarpTile {
  int batch;
  int token;
  int channel;
  int tokens;  ///< The extents, clipped to the output.
  int channels;
  int first_k;
  unsigned lane;
};

/// The scales and zero points of integer groups. A lane copies 16 bytes of one or the other, and
/// symmetric formats get zeros for the latter.
template <Config c>
class GroupScaleLoader {
 public:
  __device__ __forceinline__ GroupScaleLoader(const Params& params, const WarpTile& tile)
      : offset_(tile.lane * 16) {
    constexpr int scale_lanes = c.channels() / 4;
    const bool copies_scales = tile.lane < scale_lanes;
    fills_zeros_ = !copies_scales && params.zero_points.data == nullptr;
    const ByteView& view = copies_scales || fills_zeros_ ? params.scales : params.zero_points;
    const int element_bytes = copies_scales ? params.scale_bytes : 1;
    const int first_byte = (copies_scales ? tile.lane : tile.lane - scale_lanes) * 16;
    source_ = view.data + tile.batch * view.batch_bytes + int64_t{tile.channel} * element_bytes +
              first_byte;
    group_bytes_ = uint32_t(view.column_bytes);
    is_active_ = first_byte < tile.channels * element_bytes;
  }

  __device__ __forceinline__ void load(const LaunchConfig& launch, int stage, int k) const {
#pragma unroll
    for (int slot = 0; slot < c.scale_slots(); ++slot) {
      const int column = slot == 0 ? k : min(k + slot * packing_group, launch.k - 1);
      const uint32_t group = launch.group_size.quotient(column);
      copy_or_fill(stage + offset_ + slot * c.scale_slot_bytes(),
                   source_ + std::uint64_t{group} * group_bytes_, is_active_, fills_zeros_);
    }
  }

 private:
  const char* source_;
  uint32_t group_bytes_;
  int offset_;
  bool is_active_;
  bool fills_zeros_;
};

/// NVFP4 and MX scales. A lane copies the four of one channel from one 128x4 tile.
template <Config c>
class TiledScaleLoader {
 public:
  __device__ __forceinline__ TiledScaleLoader(const Params& params, const WarpTile& tile)
      : offset_(tile.lane * 4) {
#pragma unroll
    for (int i = 0; i < c.lane_channels(); ++i) {
      const int channel = tile.channel + min(int(i * warp_size + tile.lane), tile.channels - 1);
      sources_[i] = params.scales.data + tile.batch * params.scales.batch_bytes +
                    get_tiled_offset(channel, 0, params.launch.scale_tile_count);
    }
  }

  __device__ __forceinline__ void load(const LaunchConfig& launch, int stage, int k) const {
#pragma unroll
    for (int slot = 0; slot < c.scale_slots(); ++slot) {
      // Past the last tile any finite scale serves, since the activations there are zeros.
      const unsigned scale_tile =
          min(unsigned(k) / tile_k * c.scale_slots() + slot, unsigned(launch.scale_tile_count - 1));
#pragma unroll
      for (int i = 0; i < c.lane_channels(); ++i) {
        AsyncCopy<uint32_t>().start(
            stage + offset_ + slot * c.scale_slot_bytes() + i * warp_size * 4,
            sources_[i] + scale_tile * scale_tile_bytes, true);
      }
    }
  }

 private:
  const char* sources_[c.lane_channels()];
  int offset_;
};

template <Config c>
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const Params& params, const WarpTile& tile)
      : scales_(params, tile),
        source_(params.weights.data + tile.batch * params.weights.batch_bytes +
                (tile.channel + tile.lane / 4) * params.weights.row_bytes +
                (tile.lane % 4 * 16 + unsigned(tile.first_k) / 2)),
        offset_(params.launch.layout.weights_offset +
                get_chunk_offset(tile.lane / 4, tile.lane % 4)),
        row_limit_(tile.channels - tile.lane / 4),
        k_limit_(params.launch.k - tile.lane % 4 * packing_group) {}

  /// Starts the copies of the warp's next k-step, which begins at `k`.
  __device__ __forceinline__ void load_next(const Params& params, int stage, int k) {
    const int row_limit = k < k_limit_ ? row_limit_ : 0;
#pragma unroll
    for (int row = 0; row < c.channels(); row += 8) {
      AsyncCopy<uint4, true>().start(
          stage + offset_ + row * (tile_k / 2),
          source_ + std::uint64_t{uint32_t(params.weights.row_bytes)} * row, row < row_limit);
    }
    source_ += unsigned(params.launch.k_stride) / 2;
    scales_.load(params.launch, stage, k);
  }

 private:
  std::conditional_t<c.decodes_integers(), GroupScaleLoader<c>, TiledScaleLoader<c>> scales_;
  const char* source_;
  int offset_;
  int row_limit_;
  int k_limit_;
};

/// Adjacent lanes copy one token's k-step, with zeros past K.
template <Config c>
class ActivationLoader {
 public:
  __device__ __forceinline__ ActivationLoader(const Params& params, const WarpTile& tile)
      : source_(params.activations.data + tile.batch * params.activations.batch_bytes +
                (tile.token + tile.lane / token_lanes) * params.activations.row_bytes +
                (tile.lane % token_lanes * 16 + element_bytes * tile.first_k)),
        offset_(get_token_offset<c>(tile.lane / token_lanes, tile.lane % token_lanes)),
        tokens_(tile.tokens),
        token_limit_(tile.tokens - tile.lane / token_lanes),
        k_limit_(params.launch.k - tile.lane % token_lanes * (16 / element_bytes)) {}

  __device__ __forceinline__ void load_next(const Params& params, int stage, int k) {
    constexpr int token_step = warp_size / token_lanes;
#pragma unroll
    for (int token = 0; token < c.tokens(); token += token_step) {
      if (token == token_step && tokens_ <= token_step) break;
      copy_or_fill(stage + SharedLayout::get_activations_offset(c) + (offset_ ^ (token % 8 * 16)) +
                       token * c.token_bytes(),
                   source_ + params.activations.row_bytes * token, token < token_limit_,
                   k >= k_limit_);
    }
    source_ += element_bytes * unsigned(params.launch.k_stride);
  }

 private:
  static constexpr int element_bytes = info(c.math).bits / 8;
  static constexpr int token_lanes = c.token_bytes() / 16;

  const char* source_;
  int offset_;
  int tokens_;
  int token_limit_;
  int k_limit_;
};

}  // namespace quantgemm::cuda::streaming
