// LLM.int8: the columns of the activations that stay in floating point.
#pragma once

#include "format/access.hpp"
#include "format/arena.hpp"
#include "quantgemm/problem.hpp"

namespace quantgemm {

QG_HD float round_threshold(Type input, float threshold) {
  return decode(input, encode_float(input, threshold));
}

/// A row's scale leaves out its outlier elements, but not the rest of their columns. NaN stays in.
QG_HD uint32_t inlier_magnitude(float value, float threshold) {
  return fabsf(value) > threshold ? 0 : magnitude_bits(value);
}

/// Resides in the workspace, sized for K outlier columns. The INT8 codes are zero
/// wherever `values` holds the activation.
struct Outliers {
  /// The GPU kernels take them 64 at a time, and find zeros up to the next multiple.
  static constexpr int group = 64;
  /// The rows are searched in up to this many slices, each with a bit per column.
  static constexpr int slices = 8;
  /// The most columns whose weights a GPU kernel can keep in registers. Past that, the GPU lists
  /// all K in order, with zeros for the others' values, and reads the weights a second time.
  static constexpr int max_gathered_columns = 128;

  /// A column that holds an outlier, and its index in the list.
  struct Pick {
    uint32_t column : 18;
    uint32_t index : 14;

    /// Both fields exceed any valid value.
    static constexpr Pick none() { return {(1 << 18) - 1, (1 << 14) - 1}; }
  };

  std::int32_t* count = nullptr;
  std::int32_t* columns = nullptr;
  Pick* picks = nullptr;           ///< [max_gathered_columns], on a GPU.
  std::uint16_t* marks = nullptr;  ///< [K / 16][slices]
  View values;                     ///< [M, count] of the activations' type.
  /// A row contributes only its own outliers, and has zeros in the other listed columns. The list
  /// then ascends, and a GPU's holds whole runs of 16, which is one instruction's K. So a row's
  /// products are accumulated in the same order whatever else is listed.
  bool per_row = false;

  static Outliers partition_workspace(const Problem& problem, Arena& arena) {
    const int64_t capacity = round_up(problem.k, group);
    return {static_cast<std::int32_t*>(arena.allocate(4)),
            static_cast<std::int32_t*>(arena.allocate(4 * capacity)),
            static_cast<Pick*>(arena.allocate(max_gathered_columns * sizeof(Pick))),
            static_cast<std::uint16_t*>(arena.allocate(slices * capacity / 8)),
            arena.aligned_view(problem.input, 1, {problem.m, capacity}),
            problem.batch_invariant};
  }
};

}  // namespace quantgemm
