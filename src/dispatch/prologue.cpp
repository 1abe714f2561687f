#include "dispatch/prologue.hpp"

#include "backend/backend.hpp"
#include "quantgemm/quantize.hpp"

namespace quantgemm {

Prologue::Prologue(const Problem& problem, const Kernel& kernel, Arena& arena) : problem_(problem) {
  const Shape shape{problem.m, problem.k};
  if (problem.has_permutation)
    permuted_ = arena.aligned_view(problem.input, problem.batches, shape);
  if (problem.quantizes_input() || realigns_activations(problem)) {
    Format untiled = problem.a;
    untiled.tiled_scales = false;
    const bool with_values = !problem.quantizes_input() || !kernel.quantizes_input(problem);
    staged_ = is_float(untiled.element)
                  ? plain(arena.aligned_view(untiled.element, problem.batches, shape))
                  : arena.tensor(untiled, problem.batches, shape, with_values);
    if (problem.quantizes_input() && with_values && can_lose_nan(problem.a)) {
      row_scales_ = untiled.block_rows == 1 && staged_.scales
                        ? staged_.scales
                        : arena.view(Type::f32, problem.batches, {problem.m, 1});
    }
  }
  if (problem.splits_outliers) outliers_ = Outliers::partition_workspace(problem, arena);
}

Tensor Prologue::run(const Operands& operands, StreamContext context) const {
  const Backend& backend = get_backend(context.device);
  const GroupIndex groups(operands);
  Tensor a = operands.a;
  if (permuted_) {
    backend.run(PermuteColumnsOp{a.values, permuted_, operands.b.permutation, groups,
                                 operands.b.preparation.settled},
                context);
    a.values = permuted_;
  }
  if (problem_.splits_outliers) {
    const float threshold = round_threshold(problem_.input, operands.outlier_threshold);
    backend.split_outliers(a.values, threshold, staged_, outliers_, context);
    return staged_;
  }
  if (problem_.quantizes_input()) return quantize_input(a, groups, context);
  return realigns_activations(problem_) ? realign_activations(a, context) : a;
}

Tensor Prologue::quantize_input(const Tensor& a, const GroupIndex& groups,
                                StreamContext context) const {
  const Backend& backend = get_backend(context.device);
  Tensor staged = staged_;
  staged.values.batches = staged.scales.batches = staged.global_scale.batches = a.values.batches;
  staged.zero_points = a.zero_points;
  if (a.scales) staged.scales = a.scales;
  if (a.global_scale) {
    staged.global_scale = a.global_scale;
  } else if (staged.global_scale && staged.values) {
    backend.find_scales({a.values, staged, ScaleKind::global, groups}, context);
  }
  if (staged.values)
    return quantize_activations(a.values, staged, bool(a.scales), row_scales_, groups, context);
  staged.values = a.values;
  return staged;
}

Tensor Prologue::realign_activations(const Tensor& a, StreamContext context) const {
  Tensor staged = staged_;
  staged.values.batches = staged.scales.batches = a.values.batches;
  staged.global_scale = a.global_scale;
  staged.zero_points = a.zero_points;
  if (is_float(a.values.type)) {
    get_backend(context.device).run(DequantizeOp{plain(a.values), staged.values}, context);
  } else {
    relayout(a, staged, context.stream);
  }
  return staged;
}

}  // namespace quantgemm
