#include "cpu/plane_planner.hpp"

#include <bit>
#include <limits>
#include <numeric>

namespace quantgemm::simd {
namespace {

/// Whether one byte holds every value of `type` in fixed point.
bool fits_one_plane(Type type) {
  return type == Type::i8 || type == Type::e2m1 || type == Type::e2m3;
}

/// The mean of the batches or groups.
int64_t estimate_token_count(const Problem& p) {
  if (p.grouping == Grouping::none) return p.m;
  return std::max<int64_t>(1, p.expected_rows / std::max<int64_t>(1, p.groups));
}

struct TokenInterval {
  int64_t min;
  int64_t max = std::numeric_limits<int64_t>::max();
};

/// The token counts at which the plane kernel is faster than the float kernels, as measured on
/// Emerald Rapids and Zen 3. Its time grows with the planes and with the ranges. At one or two
/// tokens memory bounds all kernels, and the GEMV kernel has the least overhead.
std::optional<TokenInterval> find_faster_token_counts(const Blocking& blocking, int range_k) {
  const Problem& p = blocking.problem;
  if (range_k < min_range_k) return std::nullopt;
  if (fits_one_plane(p.a.element)) return TokenInterval{p.b.element == Type::i4 ? 1 : 3};
  // Two planes need VNNI to gain over the FMA, and have no more throughput than AMD's vdpbf16ps.
  const bool has_vnni = blocking.routines.planes.max_range_k == plane_step_k;
  if (!has_vnni || &blocking.gemm != &blocking.routines.f32 || range_k == min_range_k)
    return std::nullopt;
  if (is_quantized(p.a.element)) return TokenInterval{range_k == plane_step_k ? 2 : 5};
  // Activations with outliers take three planes, and then as long as the tiled kernel.
  if (is_half(p.a.element) && range_k == plane_step_k) return TokenInterval{3, 64};
  return std::nullopt;
}

}  // namespace

std::optional<PlanePlan> plan_plane_kernel(const Blocking& blocking) {
  const Problem& p = blocking.problem;
  // The tiled kernel serves strided weights and general groups, in another order of summation.
  if (p.batch_invariant || p.grouping == Grouping::general) return std::nullopt;
  const int max_range_k = blocking.routines.planes.max_range_k;
  if (max_range_k == 0 || p.b.bits() != 4 || !p.b.blocked() || p.k == 0) return std::nullopt;
  const int range_k = std::gcd(max_range_k, std::gcd(p.a.block_k, p.b.block_k));
  const auto interval = find_faster_token_counts(blocking, range_k);
  if (!interval) return std::nullopt;
  const int64_t token_count = estimate_token_count(p);
  return PlanePlan{{.step_count = ceil_div(p.k, plane_step_k),
                    .token_count = p.m,
                    .plane_capacity = fits_one_plane(p.a.element) ? 1 : max_planes,
                    .range_shift = std::countr_zero(uint32_t(range_k))},
                   interval->min <= token_count && token_count <= interval->max};
}

}  // namespace quantgemm::simd
