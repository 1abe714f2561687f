// The passes over float values: maxima, outlier columns and quantizing.
#pragma once

#include "cpu/simd/codec.hpp"

namespace quantgemm::simd {
namespace {

QG_INLINE Words find_lane_amax(const Row& row, int64_t first, int64_t end, ExcludedRange excluded) {
  Words maxima{};
  for (int64_t k = first; k < end; k += lanes) {
    const auto bits = Words(abs(row.read(k, end - k)));
    maxima = max(maxima, bits - excluded.low <= excluded.high - excluded.low ? Words{} : bits);
  }
  return maxima;
}

inline uint32_t find_amax(const View& view, int64_t batch, int64_t row, int64_t first,
                          int64_t count, ExcludedRange excluded) {
  return reduce_max(find_lane_amax(Row(view, batch, row), first, first + count, excluded));
}

inline std::uint64_t find_outlier_columns(const View& view, const Window& window, float threshold) {
  Ints above[64 / lanes]{};
  for (int64_t r = window.row; r < window.row + window.rows; ++r) {
    const Row row(view, window.batch, r);
    for (int k = 0; k < window.columns; k += lanes)
      above[k / lanes] |= abs(row.read(window.column + k, window.columns - k)) > threshold;
  }
  std::uint64_t columns = 0;
  for (int k = 0; k < window.columns; ++k)
    columns |= std::uint64_t{above[k / lanes][k % lanes] != 0} << k;
  return columns;
}

/// Reduces each group to its extremes, from which `op` computes the same scale and zero point.
inline void find_group_scales(const FindGroupScalesOp& op, int64_t batch, int64_t row) {
  std::array<uint32_t, 2> extremes{};
  FindGroupScalesOp reduced{matrix(extremes.data(), Type::f32, 1, extremes.size(), cpu), op.to};
  reduced.to.format.block_k = whole;
  const Row from(op.from, batch, row);
  for (int64_t group = 0, k = 0; k < op.from.columns; ++group) {
    const int64_t end = std::min(op.from.columns, get_block_end(op.to.format, k));
    // As unsigned bits, negative values order by magnitude above all others; as signed bits,
    // positive values do. NaN is the largest of either sign.
    Words negative{};
    Words positive{};
    for (; k < end; k += lanes) {
      const auto bits = Words(from.read(k, end - k));
      negative = max(negative, bits);
      positive = Words(max(Ints(positive), Ints(bits)));
    }
    extremes = {reduce_max(negative), reduce_max(positive)};
    reduced(batch, row, group);
  }
}

/// As `add_zero_point`. Floats from 2^23 on are integers already.
QG_INLINE Floats round_and_add(Floats quotients, float zero_point) {
  const Floats magnitude = abs(quotients);
  const Floats rounded_magnitude = magnitude < 0x1p23F ? magnitude + 0x1p23F - 0x1p23F : magnitude;
  const auto rounded = Floats(Words(rounded_magnitude) | (Words(quotients) & sign_bit));
  return (magnitude >= 0 ? rounded : Floats{}) + zero_point;
}

/// Chooses and stores the scales of `count` blocks of a row, given a vector of maxima for each.
QG_INLINE Floats store_scales(Words (&lane_maxima)[lanes], const Tensor& to, int64_t batch,
                              int64_t row, int64_t first_block, int count, float gain) {
  transpose(lane_maxima);
  Words maxima{};
  QG_UNROLLED for (const Words& vector : lane_maxima) maxima = max(maxima, vector);
  const Format format = to.format;
  uint32_t codes[lanes]{};
  if (format.has_global_scale()) {
    // As `choose_scale`, whose rounding is slow for one value.
    const Floats scales = Floats(maxima) / info(format.element).max * gain;
    store(codes, encode(Type::e4m3, info(Type::e4m3),
                        maxima < infinity_bits ? scales : Floats(broadcast(nan_bits))));
  } else if (format.has_exponent_scales()) {
    for (int i = 0; i < lanes; ++i) codes[i] = choose_scale(format, maxima[i], gain);
  } else {
    for (int i = 0; i < count; ++i) codes[i] = choose_scale(format, maxima[i], gain);
  }
  const int64_t offset = get_scale_offset(to, batch, row, first_block);
  if (format.has_byte_scales() && !format.tiled_scales && to.scales.column_stride == 1 &&
      count == lanes) {
    store(static_cast<std::uint8_t*>(to.scales.data) + offset, narrow_to_bytes(load(codes)));
  } else {
    for (int i = 0; i < count; ++i)
      store_code(to.scales, get_scale_offset(to, batch, row, first_block + i), codes[i]);
  }
  return decode_scales(format.scale, load(codes) << (format.has_byte_scales() ? 24 : 0));
}

/// Quantizes the columns from `first`, the start of a block, to `end` of a row. Column k of `to` is
/// column k - `first` of `from`.
inline void quantize_row(const Row from, const Tensor& to, int64_t batch, int64_t row,
                         int64_t first, int64_t end, bool computes_scales) {
  const Row codes(to.values, batch, row);
  const float gain = load_global_gain(to, batch, row);
  const bool has_zero_points = bool(to.zero_points);
  const int64_t length = end - first;
  const int64_t block = to.format.block_k == whole ? length : to.format.block_k;
  for (int64_t start = 0; start < length; start += lanes * block) {
    const int count = length - start >= lanes * block ? lanes : ceil_div(length - start, block);
    Floats scales{};
    if (computes_scales) {
      Words lane_maxima[lanes]{};
      for (int64_t i = 0, k = start; i < count; ++i, k += block)
        lane_maxima[i] = find_lane_amax(from, k, std::min(length, k + block), {});
      scales = store_scales(lane_maxima, to, batch, row,
                            get_block_index(first + start, to.format.block_k), count, gain);
    } else {
      for (int i = 0; i < count; ++i)
        scales[i] = load_scale(to, batch, row, first + start + i * block);
    }
    const Floats divisors = scales / gain;
    for (int i = 0; i < count; ++i) {
      const float divisor = divisors[i];
      const bool usable = fabsf(divisor) > 0;
      const auto zero_point = float(load_zero_point(to, batch, row, first + start + i * block));
      const int64_t block_end = std::min(length, start + (i + 1) * block);
      for (int64_t k = start + i * block; k < block_end; k += lanes) {
        const Floats quotients = usable ? from.read(k, block_end - k) / divisor : Floats{};
        codes.write(first + k, block_end - k,
                    has_zero_points ? round_and_add(quotients, zero_point) : quotients);
      }
    }
  }
}

inline void quantize(const View& from, int64_t batch, int64_t row, const Tensor& to,
                     bool computes_scales) {
  quantize_row(Row(from, batch, row), to, batch, row, 0, from.columns, computes_scales);
}

}  // namespace
}  // namespace quantgemm::simd
