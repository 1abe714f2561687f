// The activations of the plane kernel, which multiplies 4-bit weights with 8-bit integer dot
// products. In each step along K a token is a fixed-point number, split into planes of one byte.
// The elements that this does not represent exactly are omitted, and multiplied in FP32.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "format/access.hpp"

namespace quantgemm::simd {

inline constexpr int plane_step_k = 128;
/// The bounds on the size of a range of K over which no scale changes.
inline constexpr int min_range_k = 16;
inline constexpr int max_step_ranges = plane_step_k / min_range_k;
inline constexpr int max_planes = 3;

/// One signed byte of each element of a step.
struct BytePlane {
  /// Of every eight elements, the even ones come first, as the nibbles of a word are unpacked.
  std::array<uint32_t, plane_step_k / 4> words;
  /// For each range, minus the dot product of its bytes and the offset of the weights' codes.
  std::array<uint32_t, max_step_ranges> initial_sums;
  /// For each range, the value of a byte of 1, with the block scale.
  std::array<float, max_step_ranges> scales;
};

/// The omitted elements that a slot lists with their values.
inline constexpr int max_listed_elements = 8;

/// One step of one token. Its planes follow it in memory. Indices count the bytes of a plane.
struct PlaneSlot {
  std::array<float, max_listed_elements> listed_values;
  std::array<std::uint8_t, max_listed_elements> listed_indices;
  /// A bit for each further omitted element, which the kernel reads from the activations.
  std::array<std::uint64_t, plane_step_k / 64> unlisted_mask;
  int listed_count;
  int plane_count;

  BytePlane* get_planes() { return reinterpret_cast<BytePlane*>(this + 1); }
  const BytePlane* get_planes() const { return reinterpret_cast<const BytePlane*>(this + 1); }
};

/// The column within a step of byte `index` of a plane.
constexpr int get_plane_column(int index) { return index / 8 * 8 + index % 4 * 2 + index / 4 % 2; }

/// Clears the lowest bit of a mask that is not zero, and returns its index.
constexpr int pop_lowest_bit(std::array<std::uint64_t, 2>& mask) {
  const int half = int(mask[0] == 0);
  const int index = 64 * half + std::countr_zero(mask[half]);
  mask[half] &= mask[half] - 1;
  return index;
}

/// How the codes of 4-bit weights become unsigned bytes: byte = value / unit + offset.
struct WeightEncoding {
  int offset;
  float unit;
};

constexpr WeightEncoding get_weight_encoding(Type type) {
  return type == Type::i4 ? WeightEncoding{int4_offset, 1} : WeightEncoding{12, 0.5F};
}

/// The slots of a problem, as [batches][steps][tokens].
struct PlaneTokens {
  std::byte* slots;
  int64_t step_count;
  int64_t token_count;
  int plane_capacity;  ///< Of each slot.
  int range_shift;     ///< From an element to its range.

  int64_t get_slot_bytes() const {
    return int64_t(sizeof(PlaneSlot) + plane_capacity * sizeof(BytePlane));
  }
  int64_t get_slot_offset(int64_t batch, int64_t step, int64_t token) const {
    return ((batch * step_count + step) * token_count + token) * get_slot_bytes();
  }
  PlaneSlot& get_slot(int64_t batch, int64_t step, int64_t token) const {
    return *reinterpret_cast<PlaneSlot*>(slots + get_slot_offset(batch, step, token));
  }
};

}  // namespace quantgemm::simd
