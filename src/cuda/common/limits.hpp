// Limits of a CUDA launch, for planners that do not include the runtime.
#pragma once

namespace quantgemm::cuda {

/// The limit of `gridDim.y` and `gridDim.z`.
inline constexpr int max_grid_extent = 65535;

}  // namespace quantgemm::cuda
