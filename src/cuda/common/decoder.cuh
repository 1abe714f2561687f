// Conversions from weight codes and their scales to pairs of 16-bit floats. All are exact, except
// that `GroupScale` rounds once.
#pragma once

#include "cuda/common/vector_io.cuh"

namespace quantgemm::cuda {

template <Type math>
using Pair = std::conditional_t<math == Type::f16, __half2, __nv_bfloat162>;

template <Type math>
__device__ __forceinline__ Pair<math> to_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<math>&>(bits);
}

template <class PairType>
__device__ __forceinline__ uint32_t to_bits(const PairType& pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <Type math>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t left, uint32_t right) {
  return to_bits(__hmul2(to_pair<math>(left), to_pair<math>(right)));
}

template <Type math>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t left, uint32_t right) {
  return to_bits(__hsub2(to_pair<math>(left), to_pair<math>(right)));
}

template <Type math>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t left, uint32_t right,
                                                       uint32_t addend) {
  return to_bits(__hfma2(to_pair<math>(left), to_pair<math>(right), to_pair<math>(addend)));
}

/// One half of `pair` in both halves. As an operand of 16-bit arithmetic, it costs no instruction.
template <Type math>
__device__ __forceinline__ uint32_t broadcast_half(uint32_t pair, bool high) {
  const Pair<math> both = to_pair<math>(pair);
  return to_bits(high ? Pair<math>(both.y, both.y) : Pair<math>(both.x, both.x));
}

/// Multiplies both values of `pair` by one of the two in `factors`.
template <Type math>
__device__ __forceinline__ uint32_t multiply_by_half(uint32_t pair, uint32_t factors, bool high) {
  return multiply_pairs<math>(pair, broadcast_half<math>(factors, high));
}

__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(set), "r"(clear));
  return result;
}

/// Moves nibbles j and j + 4 of `word` into pair j: the sign to the top, and the other three bits
/// to the low end of the exponent. That is E2M1 times 2^(1 - bias), subnormals included.
template <Type math>
__device__ __forceinline__ void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr int lowest = info(math).mantissa_bits - 1;  // The target of a nibble's bit 0.
  constexpr int gap = 12 - lowest;                      // The additional shift of its sign.
  constexpr uint32_t mask = (0x8000 | 7 << lowest) * 0x10001U;
  if constexpr (math == Type::bf16) {
    // Separating sign and magnitude for two nibbles at once leaves one shift for each.
    const uint32_t low = select_bits(0x00770077, word, word << gap);
    const uint32_t high = select_bits(0x01DC01DC, word >> gap, word);
    pairs[0] = low << 6 & mask;
    pairs[1] = low << 2 & mask;
    pairs[2] = high << 4 & mask;
    pairs[3] = high & mask;
  } else {
    // Here a sign would overwrite the next nibble's magnitude, so every other nibble is paired.
    const uint32_t even = select_bits(0x0E0E0E0E, word << 1, word << 4);
    const uint32_t odd = select_bits(0x0E0E0E0E, word >> gap, word);
    pairs[0] = even << 8 & mask;
    pairs[1] = odd << 8 & mask;
    pairs[2] = even & mask;
    pairs[3] = odd & mask;
  }
}

/// 2^exponent in both halves.
template <Type math>
__device__ constexpr uint32_t power_pair(int exponent) {
  return ((info(math).exponent_bias + exponent) << info(math).mantissa_bits) * 0x10001U;
}

/// The factor that undoes `spread_e2m1`, times 2^-headroom.
template <Type math>
__device__ constexpr uint32_t e2m1_gain(int headroom) {
  return power_pair<math>(info(math).exponent_bias - 1 - headroom);
}

/// E4M3 on GPUs that cannot convert it, as `widen_pair`.
template <Type math>
__device__ __forceinline__ uint32_t shift_e4m3(uint32_t codes, int pair) {
  constexpr TypeInfo t = info(math);
  constexpr int lowest = t.mantissa_bits - info(Type::e4m3).mantissa_bits;
  uint32_t extended;  // Each byte sign-extended to 16 bits.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(codes), "r"(pair == 0 ? 0x9180 : 0xB3A2));
  const uint32_t values =
      multiply_pairs<math>(extended << lowest & (0x8000 | 0x7F << lowest) * 0x10001U,
                           power_pair<math>(t.exponent_bias - info(Type::e4m3).exponent_bias));
  // The NaN code is now 480. It alone overflows this product, and infinity times zero is NaN.
  constexpr uint32_t nine_eighths = 0x10001U << (t.mantissa_bits - 3);
  const uint32_t large =
      multiply_pairs<math>(values, power_pair<math>(t.exponent_bias - 8) | nine_eighths);
  return multiply_add_pairs<math>(large, 0, values);
}

/// Two 8-bit codes from the low half of `codes`, or for pair 1 from the high half.
template <Type element, Type math>
__device__ __forceinline__ uint32_t widen_pair(uint32_t codes, int pair = 0) {
  if constexpr (element == Type::i8) {
    // A byte becomes the low mantissa of a float whose ulp is 1, and the offset is subtracted.
    // bf16 has seven mantissa bits, so there the sign bit doubles the offset.
    constexpr uint32_t origin = power_pair<math>(info(math).mantissa_bits);
    constexpr uint32_t signs = 0x00800080;
    const uint32_t spread = __byte_perm(codes, origin, pair == 0 ? 0x5150 : 0x5352);
    const uint32_t biased = math == Type::f16 ? spread ^ signs : spread & ~signs;
    const uint32_t offset = math == Type::f16 ? origin | signs : spread & (0xFF00FF00 | signs);
    return subtract_pairs<math>(biased, offset);
  } else {
#if __CUDA_ARCH__ < 890
    if constexpr (element == Type::e4m3) return shift_e4m3<math>(codes, pair);
#endif
    const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(
        codes >> 16 * pair, element == Type::e4m3 ? __NV_E4M3 : __NV_E5M2);
    if constexpr (math == Type::f16) return to_bits(halves);
    return pack_halves<math>(__low2float(halves), __high2float(halves));
  }
}

/// The scales of 32 weights, as a pair: NVFP4's two times `gain`, or MX's one twice.
template <Type scale_type, Type math>
__device__ __forceinline__ uint32_t load_scale_pair(const char* codes, uint32_t gain) {
  if constexpr (scale_type == Type::e4m3) {
    return multiply_pairs<math>(
        widen_pair<Type::e4m3, math>(*reinterpret_cast<const std::uint16_t*>(codes)), gain);
  } else {
    const float scale = decode(Type::ue8m0, std::uint8_t(*codes));
    return pack_halves<math>(scale, scale);
  }
}

/// Decodes the integer codes of one group to `element - zero_point`, exactly.
template <Type element, Type math>
class IntegerDecoder {
 public:
  /// An INT4 `zero_point` lies in -8..7.
  __device__ __forceinline__ explicit IntegerDecoder(int zero_point = 0) {
    if constexpr (element == Type::i4) {
      offset_ = pack_offsets(zero_point, zero_point);
      if constexpr (math == Type::f16)
        high_offset_ = high_origin + uint32_t(int4_offset + zero_point) * 0x100010U;
    } else {
      offset_ = pack_halves<math>(float(zero_point), float(zero_point));
    }
  }

  /// INT4: the zero points of two rows in one register, for `from_offsets`.
  __device__ __forceinline__ static uint32_t pack_offsets(int low_zero_point, int high_zero_point) {
    return low_origin + int4_offset * 0x10001U + low_zero_point + high_zero_point * 0x10000U;
  }

  __device__ __forceinline__ static IntegerDecoder from_offsets(uint32_t offsets, bool high) {
    IntegerDecoder decoder;
    decoder.offset_ = broadcast_half<math>(offsets, high);
    if constexpr (math == Type::f16) {
      constexpr uint32_t origin_difference = 0x63806380;  // 1024 - 64
      decoder.high_offset_ =
          broadcast_half<math>(subtract_pairs<math>(offsets, origin_difference), high);
    }
    return decoder;
  }

  /// INT4: nibbles j and j + 4 of `word` become pair j, as in `spread_e2m1`.
  __device__ __forceinline__ void decode_word(uint32_t word, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = decode_pair(word, j);
  }

  /// Pair `index` of `word`: 0 to 3 for INT4, and 0 or 1 (the low or high two bytes) for INT8.
  __device__ __forceinline__ uint32_t decode_pair(uint32_t word, int index) const {
    if constexpr (element == Type::i4) {
      // The f16 mantissa also holds a nibble at bits 4 to 7, which saves two shifts per word.
      if (math == Type::f16 && index % 2 == 1) {
        return subtract_pairs<math>(select_bits(0x00F000F0, word >> 4 * (index - 1), high_origin),
                                    high_offset_);
      }
      return subtract_pairs<math>(select_bits(0x000F000F, word >> 4 * index, low_origin), offset_);
    } else {
      return subtract_pairs<math>(widen_pair<element, math>(word, index), offset_);
    }
  }

 private:
  /// Floats in which mantissa bit 0 and mantissa bit 4 have the value 1.
  static constexpr uint32_t low_origin = power_pair<math>(info(math).mantissa_bits);
  static constexpr uint32_t high_origin = power_pair<math>(info(math).mantissa_bits - 4);

  uint32_t offset_;
  uint32_t high_offset_ = 0;
};

/// Converts the stored scale of an integer group, of any type, from the aligned word that holds it.
class GroupScaleReader {
 public:
  /// `index` is the scale's in its array, of which only the parity matters.
  __device__ __forceinline__ GroupScaleReader(int scale_bytes, bool is_f16, unsigned index)
      : selector_(scale_bytes == 4 ? 0x3210
                  : index % 2 == 0 ? 0x1044
                                   : 0x3244),
        is_f16_(is_f16) {}

  __device__ __forceinline__ float convert(uint32_t word) const {
    // A 16-bit scale moves to the high half of its word.
    const uint32_t code = __byte_perm(word, 0, selector_);
    return is_f16_ ? __high2float(to_pair<Type::f16>(code)) : bits_to_float(code);
  }

 private:
  uint32_t selector_;
  bool is_f16_;
};

/// How a group's scale multiplies decoded integers without being rounded first.
enum class ScaleArithmetic : std::uint8_t {
  direct,  ///< The scale has the math type: one multiplication.
  /// An f16 scale is the sum of a bf16 and a remainder of 3 bits, whose product with an INT4 value
  /// is exact in bf16: a multiplication and an FMA.
  split,
  fp32,  ///< Any scale: the product is computed in FP32.
};

constexpr ScaleArithmetic select_scale_arithmetic(Type element, Type scale, Type math) {
  if (scale == math) return ScaleArithmetic::direct;
  return scale == Type::f16 && info(element).bits == 4 ? ScaleArithmetic::split
                                                       : ScaleArithmetic::fp32;
}

/// Splits each of the two f16 scales in `codes` into a bf16 and the remainder, also in bf16.
__device__ __forceinline__ void split_f16_scales(uint32_t codes, uint32_t& truncated,
                                                 uint32_t& remainders) {
  const float2 scales = __half22float2(to_pair<Type::f16>(codes));
  const auto pack_truncated = [](float low, float high) {
    return __byte_perm(float_to_bits(low), float_to_bits(high), 0x7632);
  };
  const auto get_remainder = [](float scale) {
    return scale - bits_to_float(float_to_bits(scale) & 0xFFFF0000);
  };
  truncated = pack_truncated(scales.x, scales.y);
  remainders = pack_truncated(get_remainder(scales.x), get_remainder(scales.y));
}

/// Multiplies pairs from `IntegerDecoder` by their group's scale, with one rounding to `math`.
template <Type math, ScaleArithmetic arithmetic>
class GroupScale {
 public:
  GroupScale() = default;
  /// `code` holds the stored scale, zero-extended. Only `fp32` arithmetic reads `type`.
  __device__ __forceinline__ GroupScale(uint32_t code, Type type) {
    if constexpr (arithmetic == ScaleArithmetic::direct) {
      high_ = __byte_perm(code, 0, 0x1010);
    } else if constexpr (arithmetic == ScaleArithmetic::split) {
      split_f16_scales(code, high_, low_);
      *this = from_halves(high_, low_, false);
    } else {
      high_ = type == Type::f32    ? code
              : type == Type::bf16 ? code << 16
                                   : __float_as_uint(decode(Type::f16, code));
    }
  }

  /// From one half of `scales`, in the math type. For `split`, the two are `split_f16_scales`'s.
  __device__ __forceinline__ static GroupScale from_halves(uint32_t scales, uint32_t remainders,
                                                           bool high) {
    GroupScale scale;
    scale.high_ = broadcast_half<math>(scales, high);
    scale.low_ = broadcast_half<math>(remainders, high);
    return scale;
  }

  __device__ __forceinline__ uint32_t scale_pair(uint32_t pair) const {
    if constexpr (arithmetic == ScaleArithmetic::direct) {
      return multiply_pairs<math>(pair, high_);
    } else if constexpr (arithmetic == ScaleArithmetic::split) {
      return multiply_add_pairs<math>(pair, high_, multiply_pairs<math>(pair, low_));
    } else {
      const float scale = __uint_as_float(high_);
      return pack_halves<math>(__low2float(to_pair<math>(pair)) * scale,
                               __high2float(to_pair<math>(pair)) * scale);
    }
  }

 private:
  uint32_t high_ = 0;
  uint32_t low_ = 0;
};

}  // namespace quantgemm::cuda
