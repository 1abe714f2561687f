// The argument of the Hopper kernel.
#pragma once

#include <cuda.h>

#include "cuda/quantize/resident_rows.hpp"
#include "cuda/wgmma/config.hpp"
#include "gemm/epilogue.hpp"
#include "gemm/outliers.hpp"

namespace quantgemm::cuda::wgmma {

/// The box heights of an operand's tensor maps, descending, and 0 for unused maps. A tile takes the
/// lowest that covers it, since out-of-bounds rows cost TMA several times what valid ones do.
template <int count>
struct BoxHeights {
  std::uint16_t rows[count];

  constexpr int find_entry(int required_rows) const {
    int entry = 0;
    for (int i = 1; i < count; ++i) entry += rows[i] >= std::max(required_rows, 1) ? 1 : 0;
    return entry;
  }
};

struct GroupMaps {
  CUtensorMap scales;
  CUtensorMap zero_points;
};

/// The parameters that a plan determines.
struct PlanParams {
  Scheduler scheduler;
  FastDivmod clusters;
  int channels;
  int tile_tokens;
  int first_unit;
  int units;  ///< An upper bound of this launch's last unit, plus one.
  /// From the first stage. At zero, a CTA has one tile, and the staging buffer aliases the stages.
  int staging_offset;
  /// From the first stage, if each CTA lists the segments itself. Otherwise zero.
  int segments_offset;
  int resident_rows_offset;  ///< From the first stage.
  Pacing pacing;
  StorePath store_path;
  bool tma_stores;     ///< Otherwise a staged output is copied element by element.
  bool early_weights;  ///< Weights may be read before the PDL wait.
  bool block_scales;
  bool coarse_scales;
  bool gated;
  BoxHeights<2> weight_boxes;
  BoxHeights<max_token_parts> token_boxes;
  StagingLayout staging;
  GroupLayout group_layout;
  GatedActivation activation;
};

/// Members are in the order in which the kernel first reads them.
struct Params : PlanParams {
  bool batched_weights;
  bool batched_activations;
  bool batched_output;
  bool batched_residual;
  bool batched_scales;
  bool batched_zero_points;
  GroupIndex groups;
  Segment* segments;
  EpilogueParams terms;
  CUtensorMap weights[2];
  CUtensorMap output;
  CUtensorMap activations[max_token_parts];
  union {
    CUtensorMap outlier_values[2] = {};
    GroupMaps group_maps;
    ResidentRowParams resident_rows;
  };
  CUtensorMap residual;
  Outliers outliers;
  Operands op;
};

}  // namespace quantgemm::cuda::wgmma
