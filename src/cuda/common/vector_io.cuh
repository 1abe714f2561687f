// Loads, stores and reductions of vectors of eight floats, for the passes over activations.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <type_traits>

#include "cuda/common/type_switch.cuh"
#include "ops/elementwise.hpp"

namespace quantgemm::cuda {

inline constexpr int warp_size = 32;

__device__ inline int log2_of(int power_of_two) { return __popc(power_of_two - 1); }

/// Holds the raw codes, so that 16-bit loads in flight take half the registers of FP32 values.
template <Type type>
struct alignas(16) FloatVector {
  using Code = std::conditional_t<type == Type::f32, uint32_t, std::uint16_t>;
  static constexpr int word_count = vector_length * sizeof(Code) / 4;

  uint32_t words[word_count];

  __device__ float operator[](int i) const {
    if constexpr (type == Type::f32) return bits_to_float(words[i]);
    if constexpr (type == Type::bf16)
      return bits_to_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    return decode(type, words[i / 2] >> 16 * (i % 2) & 0xFFFF);
  }

  __device__ uint32_t get_amax_bits() const {
    uint32_t amax = 0;
    if constexpr (type == Type::f32) {
      for (const uint32_t word : words) amax = max(amax, word & 0x7FFFFFFF);
      return amax;
    } else {
      for (const uint32_t word : words) amax = __vmaxu2(amax, word & 0x7FFF7FFF);
      return magnitude_bits(decode(type, max(amax & 0xFFFF, amax >> 16)));
    }
  }
};

/// One row of floats. Reads past its end give zeros.
template <Type type>
class FloatRow {
 public:
  using Vector = FloatVector<type>;
  using Code = typename Vector::Code;

  __device__ FloatRow(const void* data, int length, int64_t stride = 1)
      : data_(static_cast<const Code*>(data)), stride_(stride), length_(length) {}

  /// Loads groups `first`, `first + step` and so on, each of `group` adjacent vectors. `aligned`
  /// asserts a contiguous, 16-byte-aligned row of whole vectors.
  template <bool aligned, int count, int group>
  __device__ void load(Vector (&vectors)[count][group], int first, int step) const {
    const bool vectorized =
        aligned || (stride_ == 1 && reinterpret_cast<std::uintptr_t>(data_) % 16 == 0 &&
                    length_ % vector_length == 0);
    const auto start = [&](int i) {
      return ((first + i / group * step) * group + i % group) * vector_length;
    };
    if (vectorized) {
#pragma unroll
      for (int i = 0; i < count * group; ++i) {
        vectors[i / group][i % group] = {};
        if (start(i) < length_)
          vectors[i / group][i % group] = *reinterpret_cast<const Vector*>(data_ + start(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < count * group; ++i) {
        Code codes[vector_length];
#pragma unroll
        for (int j = 0; j < vector_length; ++j)
          codes[j] = start(i) + j < length_ ? data_[(start(i) + j) * stride_] : 0;
        memcpy(&vectors[i / group][i % group], codes, sizeof codes);
      }
    }
  }

 private:
  const Code* data_;
  int64_t stride_;
  int length_;
};

template <Type type>
__device__ uint32_t pack_halves(float low, float high) {
  uint32_t word;
  if constexpr (type == Type::f16) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

/// A view's base address and strides in bytes.
struct StridedRows {
  char* data = nullptr;
  int64_t row_bytes = 0;
  int64_t batch_bytes = 0;

  StridedRows() = default;
  explicit StridedRows(const View& view)
      : data(static_cast<char*>(view.data)),
        row_bytes(get_offset(view, 0, 1, 0) * info(view.type).bits / 8),
        batch_bytes(get_offset(view, 1, 0, 0) * info(view.type).bits / 8) {}

  template <class T>
  __device__ T* row(uint32_t batch, uint32_t index) const {
    return reinterpret_cast<T*>(data + batch * batch_bytes + index * row_bytes);
  }
};

/// Elements between a row's scales, or tiles in a row of tiles.
inline int64_t get_scale_stride(const Tensor& tensor) {
  return tensor.format.tiled_scales ? tensor.scales.columns / scale_tile_columns
                                    : tensor.scales.column_stride;
}

__device__ inline std::uint8_t* get_byte_scale_address(const StridedRows& scales, int64_t step,
                                                       bool tiled, uint32_t batch, uint32_t row,
                                                       uint32_t block) {
  return scales.row<std::uint8_t>(batch, tiled ? 0 : row) +
         (tiled ? get_tiled_offset(row, block, step) : block * step);
}

/// Stores the 16-bit values of the vector that starts at `first`. In the decoder's order, zeros
/// complete the last group of a row of `length`.
__device__ inline void store_upconverted(std::uint16_t* row, int length, int first,
                                         bool in_decoder_order, const uint32_t (&pairs)[4]) {
  if (!in_decoder_order) {
    *reinterpret_cast<uint4*>(row + first) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    return;
  }
  auto* to = reinterpret_cast<uint32_t*>(row + int(get_unpacked_index(first)));
  constexpr int half = packing_group / 2;
  const bool pads_group = (first | half) >= length;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    to[get_unpacked_index(i) / 2] =
        __byte_perm(pairs[i / 2], pairs[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
    if (pads_group) to[get_unpacked_index(half + i) / 2] = 0;
  }
}

/// `encode` of two values, the first in the low bits.
template <Type element>
__device__ uint32_t encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  if constexpr (is_fp8(element)) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE,
                                    element == Type::e4m3 ? __NV_E4M3 : __NV_E5M2);
  }
#endif
  if constexpr (element == Type::i8) {
    // ptxas fuses these into one instruction, several times as fast as two conversions to s8.
    uint32_t codes;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(codes)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return codes;
  }
  return encode(element, low) + (encode(element, high) << info(element).bits);
}

/// The value of the code that `encode` gives, but finite for a NaN.
template <Type element>
__device__ float round_to_element(float value) {
  if constexpr (element == Type::i8) return rintf(fminf(fmaxf(value, -128), 127));
  return round_to(element, value);
}

/// A chunk is two adjacent vectors: one NVFP4 block, or one 16-byte store of 8-bit codes.
inline constexpr int chunk_length = 2 * vector_length;

/// The 8-bit tensor cores get a packed word's even nibbles before its odd ones, so activations must
/// interleave each vector of eight codes with the one 16 further on. This returns half a group.
__device__ __forceinline__ uint4 to_decoder_order(uint2 vector, uint2 later_vector) {
  return {
      __byte_perm(vector.x, later_vector.x, 0x5140), __byte_perm(vector.x, later_vector.x, 0x7362),
      __byte_perm(vector.y, later_vector.y, 0x5140), __byte_perm(vector.y, later_vector.y, 0x7362)};
}

/// The same for a whole group of 32 codes.
__device__ __forceinline__ void to_decoder_order(uint4& first, uint4& second) {
  const uint4 even = to_decoder_order({first.x, first.y}, {second.x, second.y});
  second = to_decoder_order({first.z, first.w}, {second.z, second.w});
  first = even;
}

/// Stores the codes of `convert(value)`, or zeros unless `usable`. With `reorders`, adjacent lanes
/// hold the two chunks of a group, and store it in the decoder's order.
template <Type element, bool reorders = false, Type input, class Convert>
__device__ void store_chunk(char* row, int chunk, const FloatVector<input> (&vectors)[2],
                            const Convert& convert, bool usable) {
  constexpr int bits = info(element).bits;
  uint32_t words[chunk_length * bits / 32] = {};
#pragma unroll
  for (int i = 0; i < chunk_length; i += 2) {
    const FloatVector<input>& vector = vectors[i / vector_length];
    words[i * bits / 32] += encode_pair<element>(convert(vector[i % vector_length]),
                                                 convert(vector[i % vector_length + 1]))
                            << i * bits % 32;
  }
#pragma unroll
  for (uint32_t& word : words) word = usable ? word : 0;
  if constexpr (reorders) {
    const bool is_second = chunk % 2 == 1;
    const uint32_t lane_pair = 3U << (threadIdx.x % warp_size & ~1);
    const uint2 received{__shfl_xor_sync(lane_pair, is_second ? words[0] : words[2], 1),
                         __shfl_xor_sync(lane_pair, is_second ? words[1] : words[3], 1)};
    reinterpret_cast<uint4*>(row)[chunk] =
        to_decoder_order(is_second ? received : uint2{words[0], words[1]},
                         is_second ? uint2{words[2], words[3]} : received);
  } else if constexpr (bits == 8) {
    reinterpret_cast<uint4*>(row)[chunk] = {words[0], words[1], words[2], words[3]};
  } else {
    reinterpret_cast<uint2*>(row)[chunk] = {words[0], words[1]};
  }
}

template <Type element, bool bounded, bool reorders = false, Type input>
__device__ void store_chunk(char* row, int chunk, const FloatVector<input> (&vectors)[2],
                            const Scaler& scaler) {
  store_chunk<element, reorders>(
      row, chunk, vectors, [&](float value) { return scaler.divide<bounded>(value); },
      scaler.usable());
}

__device__ inline uint32_t reduce_warp_max(uint32_t value) {
  namespace groups = cooperative_groups;
  return groups::reduce(groups::tiled_partition<warp_size>(groups::this_thread_block()), value,
                        groups::greater<uint32_t>());
}

/// The maximum over a CTA of whole warps, for every thread. Call it once per kernel.
__device__ inline uint32_t reduce_cta_max(uint32_t value) {
  __shared__ uint32_t partial[warp_size];
  const unsigned lane = threadIdx.x % warp_size;
  value = reduce_warp_max(value);
  if (lane == 0) partial[threadIdx.x / warp_size] = value;
  __syncthreads();
  return reduce_warp_max(lane < blockDim.x / warp_size ? partial[lane] : 0);
}

/// The maximum over an aligned group of `lanes` lanes, a power of two.
__device__ inline uint32_t reduce_lane_group_max(uint32_t value, int lanes, uint32_t mask = ~0U) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = max(value, __shfl_xor_sync(mask, value, distance));
  }
  return value;
}

}  // namespace quantgemm::cuda
