// Splits one step of a token into the byte planes of planes.hpp.
#pragma once

#include "cpu/simd/pack.hpp"
#include "cpu/simd/plane_arithmetic.hpp"

#if QG_LANES >= 8

namespace quantgemm::simd {
namespace {

/// The limits on the exponent of a step's largest element, and on a block scale. Within them, no
/// plane's scale is subnormal and no partial sum overflows.
inline constexpr int max_plane_exponent = 80;
inline constexpr float max_plane_block_scale = 0x1p64F;

class PlanePacker {
 public:
  /// `step` has one row.
  QG_INLINE PlanePacker(const Tensor& a, const Window& step, const Format& weights, int range_shift)
      : encoding_(get_weight_encoding(weights.element)), range_shift_(range_shift) {
    // The kernel multiplies the initial sums by each group's own offset.
    if (weights.has_zero_points()) encoding_.offset = 1;
    read_elements(a, step);
    read_block_scales(a, step);
  }

  QG_INLINE void pack(int plane_capacity, PlaneSlot& slot) {
    const int exponent = find_max_exponent();
    slot.plane_count = std::min(2, plane_capacity);
    const auto get_unit = [&] { return power_of_two(exponent + 2 - 8 * slot.plane_count); };
    // The elements that a slot can list take about as long as one plane.
    while (convert_elements(get_unit(), slot) > max_listed_elements &&
           slot.plane_count < plane_capacity)
      ++slot.plane_count;
    float unit = get_unit() * encoding_.unit;
    for (int i = 0; i < slot.plane_count; ++i, unit *= 256)
      store_plane(i, unit, slot.get_planes()[i]);
    list_omitted_elements(slot);
  }

 private:
  using Sums = PlaneArithmetic::Sums;
  static constexpr int vector_count = plane_step_k / lanes;

  QG_INLINE void read_elements(const Tensor& a, const Window& step) {
    const View& view = a.values;
    const int bits = info(view.type).bits;
    const auto* codes = static_cast<const std::uint8_t*>(view.data) +
                        get_offset(view, step.batch, step.row, step.column) * bits / 8;
    alignas(64) std::uint8_t staged[2 * plane_step_k];
    if (step.columns < plane_step_k || view.column_stride != 1 || bits == 6 ||
        a.preparation.packed) {
      std::memset(staged, 0, sizeof staged);
      stage_row(a, step, step.row, staged);
      codes = staged;
    }
    const Minifloat minifloat(view.type == Type::i8 ? Type::f16 : view.type);
    for (int i = 0; i < vector_count; ++i) {
      const Words top = bits == 16  ? load_into_top_bits<2>(codes + i * lanes * 2)
                        : bits == 4 ? load_nibbles_into_top_bits(codes + i * lanes / 2)
                                    : load_into_top_bits<1>(codes + i * lanes);
      const Words ordered = shuffle<get_plane_column>(top, top);
      elements_[i] = view.type == Type::bf16 ? Floats(ordered)
                     : view.type == Type::i8 ? __builtin_convertvector(Ints(ordered) >> 24, Floats)
                                             : minifloat(ordered);
    }
  }

  QG_INLINE static Words load_nibbles_into_top_bits(const std::uint8_t* codes) {
    const Words indices = get_lane_indices();
    const Words words = indices < 8 ? broadcast(load<uint32_t>(codes))
                                    : broadcast(load<uint32_t>(codes + lanes / 2 - 4));
    return words << (28 - indices % 8 * 4);
  }

  QG_INLINE void read_block_scales(const Tensor& a, const Window& step) {
    block_scales_.fill(1);
    if (!a.format.blocked()) return;
    for (int range = 0; range << range_shift_ < step.columns; ++range) {
      const float scale =
          load_scale(a, step.batch, step.row, step.column + (range << range_shift_));
      const bool is_ordinary =
          fabsf(scale) >= 1 / max_plane_block_scale && fabsf(scale) <= max_plane_block_scale;
      // The product keeps a NaN.
      block_scales_[range] = is_ordinary ? scale : 0 * scale;
      extreme_range_mask_ |= uint32_t{!is_ordinary} << range;
    }
  }

  /// As in two's complement, a negative power of two counts as just below its magnitude.
  QG_INLINE int find_max_exponent() const {
    Ints maxima{};
    for (const Floats values : elements_)
      maxima = max(maxima, Ints(abs(values)) + (Ints(values) >> 31));
    return std::clamp(int(reduce_max(Words(maxima)) >> 23) - 127, -max_plane_exponent,
                      max_plane_exponent);
  }

  /// Converts to multiples of `unit`, and returns the count of elements that this omits.
  QG_INLINE int convert_elements(float unit, PlaneSlot& slot) {
    const int byte_ones = 0x010101 >> 8 * (max_planes - slot.plane_count);
    const Floats lowest = broadcast(float(-128 * byte_ones));
    const Floats highest = broadcast(float(127 * byte_ones));
    std::array<std::uint64_t, 2> mask{};
    QG_UNROLLED for (int i = 0; i < vector_count; ++i) {
      const bool is_extreme = (extreme_range_mask_ >> (i * lanes >> range_shift_) & 1) != 0;
      const Floats multiples = elements_[i] * (is_extreme ? 0 : 1 / unit);
      const auto integers = __builtin_convertvector(min(max(multiples, lowest), highest), Ints);
      const Ints is_omitted = __builtin_convertvector(integers, Floats) * unit != elements_[i];
      // The carries of this sum make the bytes signed digits.
      digits_[i] = ((is_omitted ? Words{} : Words(integers)) + 0x808080) ^ 0x808080;
      mask[i * lanes / 64] |= std::uint64_t{get_lane_mask(Words(is_omitted), lanes)}
                              << i * lanes % 64;
    }
    slot.unlisted_mask = mask;
    return std::popcount(mask[0]) + std::popcount(mask[1]);
  }

  QG_INLINE void store_plane(int index, float unit, BytePlane& plane) const {
    for (int i = 0; i < vector_count; ++i)
      store(&plane.words[i * lanes / 4], narrow_to_bytes(digits_[i] >> 8 * index));
    for (int range = 0; range < max_step_ranges; ++range)
      plane.scales[range] = unit * block_scales_[range];

    const int range_words = 1 << (range_shift_ - 2);
    const Words offsets = broadcast(encoding_.offset * 0x01010101U);
    for (int first = 0; first < int(plane.words.size()); first += std::max(lanes, range_words)) {
      Sums sums{};
      for (int word = first; word < first + std::max(lanes, range_words); word += lanes)
        sums = PlaneArithmetic::add_dot_product(offsets, load(&plane.words[word]), sums);
      const auto totals = Words(-(range_words == 4   ? reduce_sum<2>(sums)
                                  : range_words == 8 ? reduce_sum<4>(sums)
                                                     : reduce_sum(sums)));
      QG_UNROLLED for (int lane = 0; lane < lanes; lane += 4)
          plane.initial_sums[(first + lane) >> (range_shift_ - 2)] = totals[lane];
    }
  }

  QG_INLINE void list_omitted_elements(PlaneSlot& slot) const {
    auto mask = slot.unlisted_mask;
    int count = 0;
    for (; (mask[0] | mask[1]) != 0 && count < max_listed_elements; ++count) {
      const int index = pop_lowest_bit(mask);
      slot.listed_indices[count] = index;
      slot.listed_values[count] = elements_[index / lanes][index % lanes];
    }
    slot.listed_count = count;
    slot.unlisted_mask = mask;
  }

  WeightEncoding encoding_;
  int range_shift_;
  /// A bit for each range whose elements are all omitted, because of its block scale.
  uint32_t extreme_range_mask_ = 0;
  std::array<float, max_step_ranges> block_scales_;
  Floats elements_[vector_count];
  Words digits_[vector_count];
};

inline void pack_planes(const Tensor& a, const Window& step, const Format& weights,
                        const PlaneTokens& tokens) {
  PlanePacker(a, step, weights, tokens.range_shift)
      .pack(tokens.plane_capacity,
            tokens.get_slot(step.batch, step.column / plane_step_k, step.row));
}

}  // namespace
}  // namespace quantgemm::simd

#endif
