// Exact conversions from a word of 4-bit weight codes to two words of INT8 or E4M3.
#pragma once

#include "cuda/common/decoder.cuh"

namespace quantgemm::cuda {

/// A word's even nibbles and its odd ones, a byte for each. See `to_decoder_order`.
struct DecodedBytes {
  uint32_t even;
  uint32_t odd;
};

/// Symmetric INT4 decodes to each element times this.
inline constexpr int int4_byte_gain = 16;

/// Unlike `__byte_perm`, it replicates a byte's sign where a selector nibble has its top bit set.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// `(value & mask) ^ toggled` in one instruction, which the compiler would split for two constants.
__device__ __forceinline__ uint32_t mask_and_toggle(uint32_t value, uint32_t mask,
                                                    uint32_t toggled) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(toggled));
  return result;
}

inline constexpr uint32_t byte_signs = 0x80808080;

/// Each code stays in the top of its byte, where toggling the sign bit removes its offset.
__device__ __forceinline__ DecodedBytes decode_int4_to_int8(uint32_t word) {
  return {mask_and_toggle(word << 4, 0xF0F0F0F0, byte_signs),
          mask_and_toggle(word, 0xF0F0F0F0, byte_signs)};
}

/// `element - zero_point`, without a gain. Biased by 128, no byte borrows from its neighbor.
__device__ __forceinline__ DecodedBytes decode_int4_to_int8(uint32_t word, int zero_point) {
  const uint32_t offset = uint32_t(128 - int4_offset - zero_point) * 0x01010101;
  return {((word & 0x0F0F0F0F) + offset) ^ byte_signs,
          ((word >> 4 & 0x0F0F0F0F) + offset) ^ byte_signs};
}

/// Deinterleaves the bytes of a word's first four nibbles and of its last four.
__device__ __forceinline__ DecodedBytes deinterleave(uint32_t first, uint32_t last) {
  return {__byte_perm(first, last, 0x6420), __byte_perm(first, last, 0x7531)};
}

/// Two tables of magnitudes, each of which gives zero for the other's codes.
__device__ __forceinline__ DecodedBytes decode_int4_to_e4m3(uint32_t word) {
  constexpr uint2 from_8_down_to_1{0x6A6C6E70, 0x58606468};
  constexpr uint2 from_0_up_to_7{0x64605800, 0x6E6C6A68};
  const uint32_t toggled = word ^ 0x88888888;
  const auto look_up = [&](int shift) {
    return permute_bytes(from_8_down_to_1.x, from_8_down_to_1.y, word >> shift) |
           permute_bytes(from_0_up_to_7.x, from_0_up_to_7.y, toggled >> shift);
  };
  const DecodedBytes magnitudes = deinterleave(look_up(0), look_up(16));
  return {mask_and_toggle(toggled << 4, byte_signs, magnitudes.even),
          mask_and_toggle(toggled, byte_signs, magnitudes.odd)};
}

/// E2M1 times 2^e is a normal E4M3 number for each e in this range.
inline constexpr int min_e4m3_fold = -5;
inline constexpr int max_e4m3_fold = 6;

/// Each element times 2^(min_e4m3_fold + shift), by a table with the exponent added to its entries.
__device__ __forceinline__ DecodedBytes decode_e2m1_to_e4m3(uint32_t word, uint32_t shift) {
  const uint32_t low = 0x14100800 + shift * 0x08080800;
  const uint32_t high = 0x24201C18 + shift * 0x08080808;
  const uint32_t indices = word & 0x77777777;
  const DecodedBytes magnitudes =
      deinterleave(permute_bytes(low, high, indices), permute_bytes(low, high, indices >> 16));
  return {mask_and_toggle(word << 4, byte_signs, magnitudes.even),
          mask_and_toggle(word, byte_signs, magnitudes.odd)};
}

}  // namespace quantgemm::cuda
