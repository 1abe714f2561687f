#pragma once

#include <algorithm>

#include "gemm/group_index.hpp"
#include "ops/elementwise.hpp"

namespace quantgemm {

enum class ScaleKind : std::uint8_t { block, global };

/// Which values each scale of a tensor covers, and what is stored for their maximum. Back ends
/// supply the reduction.
class AmaxReduction {
 public:
  struct Block {
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t columns;
  };

  AmaxReduction(const View& values, const Tensor& out, ScaleKind kind,
                const GroupIndex& groups = {})
      : values_(values), out_(out), groups_(groups), global_(kind == ScaleKind::global) {
    if (global_) out_.format.block_rows = out_.format.block_k = whole;
    out_.format.tiled_scales = false;
    blocks_ = scale_shape(out_.format, values.rows, values.columns);
    out_.format.tiled_scales = out.format.tiled_scales;
  }

  /// The reduction that writes to `row_scales` the scale that `given` has for each row, or NaN for
  /// a row of `values` that holds a NaN.
  static AmaxReduction make_nan_check(const View& values, const Tensor& given,
                                      const View& row_scales, const GroupIndex& groups) {
    AmaxReduction reduction(values, {formats::int8, {}, row_scales}, ScaleKind::block, groups);
    reduction.checks_nan_ = true;
    reduction.given_scales_ = given.scales;
    reduction.given_block_rows_ = given.format.block_rows;
    return reduction;
  }

  constexpr const View& values() const { return values_; }
  constexpr bool is_grouped() const { return groups_.kind() != Grouping::none; }
  QG_HD bool includes(int64_t batch, int64_t row) const { return groups_.covers(batch, row); }
  constexpr Grid grid() const { return {values_.batches, blocks_.rows, blocks_.columns}; }
  constexpr bool per_tensor() const {
    return out_.format.block_rows == whole && out_.format.block_k == whole;
  }

  constexpr Block block(int64_t row, int64_t column) const {
    const int64_t rows = out_.format.block_rows == whole ? values_.rows : out_.format.block_rows;
    const int64_t columns = out_.format.block_k == whole ? values_.columns : out_.format.block_k;
    return {row * rows, column * columns, std::min(rows, values_.rows - row * rows),
            std::min(columns, values_.columns - column * columns)};
  }

  /// A maximum over the whole tensor skips non-finite values, which would corrupt every row.
  QG_HD uint32_t magnitude(float value) const {
    const uint32_t bits = magnitude_bits(value);
    return per_tensor() && bits >= infinity_bits ? 0 : bits;
  }

  constexpr const View& get_destination() const {
    return global_ ? out_.global_scale : out_.scales;
  }
  /// Whether a larger maximum gives a smaller code.
  constexpr bool is_decreasing() const { return global_ && out_.format.global_divides; }

  QG_HD uint32_t encode_scale(int64_t batch, int64_t row, uint32_t maximum) const {
    if (global_) return float_to_bits(choose_global_scale(out_.format, bits_to_float(maximum)));
    if (checks_nan_) {
      const int64_t scale_row = get_block_index(row, given_block_rows_);
      return float_to_bits(
          propagate_nan(value_or(given_scales_, batch, scale_row, 0, 1.F), maximum));
    }
    return choose_scale(out_.format, maximum, load_global_gain(out_, batch, block(row, 0).row));
  }

  QG_HD void store(int64_t batch, int64_t row, int64_t column, uint32_t maximum) const {
    const int64_t offset = global_ ? get_offset(get_destination(), batch, 0, 0)
                                   : get_scale_offset(out_, batch, row, column);
    store_code(get_destination(), offset, encode_scale(batch, row, maximum));
  }

 private:
  View values_;
  Tensor out_;
  GroupIndex groups_;
  bool global_;
  Shape blocks_;
  bool checks_nan_ = false;
  View given_scales_;
  std::int32_t given_block_rows_ = whole;
};

}  // namespace quantgemm
