#include "cpu/passes.hpp"

#include <cstring>
#include <numeric>

#include "cpu/routines.hpp"
#include "format/validate.hpp"

namespace quantgemm::passes {
namespace {

using simd::get_fastest_routines;

/// Below this many elements, waking the threads takes longer than they save.
constexpr int64_t parallel_threshold = 1 << 14;

template <class Functor>
void for_each_index(Grid grid, int64_t elements, const Functor& functor) {
#pragma omp parallel for collapse(3) if (elements > parallel_threshold)
  for (int64_t batch = 0; batch < grid.batches; ++batch) {
    for (int64_t row = 0; row < grid.rows; ++row) {
      for (int64_t column = 0; column < grid.columns; ++column) functor(batch, row, column);
    }
  }
}

template <class Functor>
void for_each_row(const View& view, const Functor& functor) {
  if (view.columns == 0) return;
  for_each_index({view.batches, view.rows, 1}, element_count(view),
                 [&](int64_t batch, int64_t row, int64_t /*column*/) { functor(batch, row); });
}

/// Copies between views of one shape if the rows of both are contiguous.
bool copy_rows(const View& from, const View& to) {
  if (from.column_stride != 1 || to.column_stride != 1) return false;
  const int bits = info(to.type).bits;
  for_each_row(to, [&](int64_t batch, int64_t row) {
    const auto get_row = [&](const View& view) {
      return static_cast<char*>(view.data) + get_offset(view, batch, row, 0) * bits / 8;
    };
    std::memcpy(get_row(to), get_row(from), to.columns * bits / 8);
  });
  return true;
}

/// Runs a functor a row at a time if it has such a path, and returns whether it did.
template <class Functor>
bool try_fast_path(const Functor& /*functor*/) {
  return false;
}

bool try_fast_path(const CopyValuesOp& functor) {
  return functor.from.preparation.packed == functor.to.preparation.packed &&
         copy_rows(functor.from.values, functor.to.values);
}

bool try_fast_path(const CopyScalesOp& functor) {
  return !functor.from.format.tiled_scales && !functor.to.format.tiled_scales &&
         functor.from.scales && copy_rows(functor.from.scales, functor.to.scales);
}

bool try_fast_path(const SumRowsOp& functor) {
  const View& weights = functor.weights;
  if (weights.column_stride != 1 || weights.columns == 0) return false;
  for_each_row(weights, [&](int64_t batch, int64_t row) {
    const std::int8_t* codes = &at<std::int8_t>(weights, batch, row, 0);
    at<std::int32_t>(functor.sums, batch, 0, row) =
        std::accumulate(codes, codes + weights.columns, 0);
  });
  return true;
}

bool try_fast_path(const FindGroupScalesOp& functor) {
  const auto find_group_scales = get_fastest_routines().find_group_scales;
  for_each_row(functor.from,
               [&](int64_t batch, int64_t row) { find_group_scales(functor, batch, row); });
  // An empty row may still have one scale.
  return functor.from.columns > 0;
}

bool try_fast_path(const EncodeOp& functor) {
  quantize(functor.from, functor.to, true, {});
  return true;
}

template <class Code>
void permute_columns(const PermuteColumnsOp& op) {
  for_each_row(op.to, [&](int64_t batch, int64_t row) {
    if (!op.groups.covers(batch, row)) return;
    const int group = op.permutation.batches > 1 ? op.groups.find_group(batch, row) : 0;
    const Code* from = &at<Code>(op.from, batch, row, 0);
    Code* to = &at<Code>(op.to, batch, row, 0);
    for (int64_t k = 0; k < op.to.columns; ++k) {
      to[k * op.to.column_stride] =
          from[load_permuted_column(op.permutation, group, k) * op.from.column_stride];
    }
  });
}

template <Type type>
bool try_fast_path(const CombineOp<type>& functor) {
  const auto combine = std::get<simd::CombineToken<type>>(get_fastest_routines().combine);
  for_each_row(functor.to, [&](int64_t /*batch*/, int64_t token) { combine(functor, token); });
  return true;
}

}  // namespace

void run(const ElementwiseOp& functor) {
  std::visit(
      [](const auto& functor) {
        if (!try_fast_path(functor))
          for_each_index(functor.grid(), functor.grid().size() * vector_length, functor);
      },
      functor);
}

void run(const CollectiveOp& functor) {
  std::visit(
      [](const auto& functor) {
        for_each_index({1, 1, functor.collective_count()},
                       functor.collective_count() * functor.items(),
                       [&](int64_t, int64_t, int64_t collective) {
                         functor(SerialCollective{}, int(collective));
                       });
      },
      functor);
}

void run(const BindGroupsOp& functor) { for_each_index(functor.grid(), 0, functor); }

void run(const PermuteColumnsOp& functor) {
  if (info(functor.to.type).bits == 32) return permute_columns<uint32_t>(functor);
  permute_columns<std::uint16_t>(functor);
}

void find_scales(const AmaxReduction& reduction) {
  const View& values = reduction.values();
  const auto find_amax = get_fastest_routines().find_amax;
  const simd::ExcludedRange excluded =
      reduction.per_tensor() ? simd::ExcludedRange{infinity_bits} : simd::ExcludedRange{};
  const auto find_row_amax = [&](int64_t batch, int64_t row, int64_t first, int64_t count) {
    return reduction.includes(batch, row) ? find_amax(values, batch, row, first, count, excluded)
                                          : 0;
  };
  if (!reduction.per_tensor()) {
    for_each_index(reduction.grid(), element_count(values),
                   [&](int64_t batch, int64_t row, int64_t column) {
                     const AmaxReduction::Block block = reduction.block(row, column);
                     uint32_t amax = 0;
                     for (int64_t r = block.row; r < block.row + block.rows; ++r)
                       amax = std::max(amax, find_row_amax(batch, r, block.column, block.columns));
                     reduction.store(batch, row, column, amax);
                   });
    return;
  }
  for (int64_t batch = 0; batch < values.batches; ++batch) {
    uint32_t amax = 0;
#pragma omp parallel for reduction(max : amax) if (values.rows * values.columns > \
                                                       parallel_threshold)
    for (int64_t row = 0; row < values.rows; ++row)
      amax = std::max(amax, find_row_amax(batch, row, 0, values.columns));
    reduction.store(batch, 0, 0, amax);
  }
}

void quantize(const View& values, const Tensor& out, bool given_scales, const GroupIndex& groups) {
  // A block within one row is still in the cache when its scale is known.
  const bool fused = !given_scales && out.format.block_rows == 1 && values.columns > 0;
  if (!given_scales && !fused) find_scales({values, out, ScaleKind::block, groups});
  const auto quantize_row = get_fastest_routines().quantize;
  for_each_row(values, [&](int64_t batch, int64_t row) {
    if (groups.covers(batch, row)) quantize_row(values, batch, row, out, fused);
  });
}

void split_outliers(const View& values, float threshold, const Tensor& out,
                    const Outliers& outliers) {
  const simd::Routines& routines = get_fastest_routines();
  // `outliers.marks` holds more than one bit per column.
  auto* marks = reinterpret_cast<std::uint64_t*>(outliers.marks);
  const int64_t groups = ceil_div(values.columns, 64);
  for_each_index({1, 1, groups}, element_count(values), [&](int64_t, int64_t, int64_t group) {
    const int columns = int(std::min<int64_t>(64, values.columns - 64 * group));
    marks[group] = routines.find_outlier_columns(
        values, {0, 0, 64 * group, int(values.rows), columns}, threshold);
  });
  std::int32_t count = 0;
  for (int64_t group = 0; group < groups; ++group) {
    for (std::uint64_t mask = marks[group]; mask != 0; mask &= mask - 1)
      outliers.columns[count++] = std::int32_t(64 * group + std::countr_zero(mask));
  }
  *outliers.count = count;

  // As `inlier_magnitude`. Nothing exceeds an infinite threshold.
  const simd::ExcludedRange outlier_range =
      std::isinf(threshold) ? simd::ExcludedRange{}
                            : simd::ExcludedRange{magnitude_bits(threshold) + 1, infinity_bits};
  for_each_index({1, values.rows, 1}, element_count(values), [&](int64_t, int64_t row, int64_t) {
    store_code(
        out.scales, get_offset(out.scales, 0, row, 0),
        choose_scale(out.format,
                     routines.find_amax(values, 0, row, 0, values.columns, outlier_range), 1));
    routines.quantize(values, 0, row, out, false);
    for (int i = 0; i < count; ++i) {
      const int column = outliers.columns[i];
      const uint32_t code = load_code(values, get_offset(values, 0, row, column));
      const bool is_extracted = !outliers.per_row || fabsf(decode(values.type, code)) > threshold;
      if (is_extracted) at<std::int8_t>(out.values, 0, row, column) = 0;
      store_code(outliers.values, get_offset(outliers.values, 0, row, i), is_extracted ? code : 0);
    }
  });
}

}  // namespace quantgemm::passes
