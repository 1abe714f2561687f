// Decides whether the plane kernel runs, and lays out its activations.
#pragma once

#include <optional>

#include "cpu/blocking.hpp"

namespace quantgemm::simd {

struct PlanePlan {
  PlaneTokens tokens;  ///< The caller sets its `slots`.
  /// Whether the plane kernel is the fastest for the problem's token count. The workspace holds
  /// the slots either way, so that its size does not depend on the number of groups.
  bool is_fastest;
};

/// Empty if the plane kernel is not used for the problem's formats at any token count.
std::optional<PlanePlan> plan_plane_kernel(const Blocking& blocking);

}  // namespace quantgemm::simd
