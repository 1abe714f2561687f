// The constants of the small-M cost model. bench/tuner/fit_costs.py fits them jointly
// with the Hopper kernels', since the planner compares the two families.
#pragma once

#include "cuda/streaming/planner.hpp"

namespace quantgemm::cuda::streaming {

struct StreamingCosts {
  // Issue cycles of one k-step in one warp: for each fragment of weights by `Decoder`, for each of
  // their MMAs' column fragments, and for each token.
  double int4_cycles = 74.1;
  double int4_chunk_cycles = 71.7;
  double nvfp4_cycles = 118;
  double mxfp4_cycles = 108;
  double column_cycles = 22.4;
  double token_cycles = 5.39;
  // The same with INT8 instructions.
  double byte_cycles = 70.7;
  double byte_column_cycles = 20.9;
  double byte_token_cycles = 7.07;
  double grouped_tile_cycles = 84.3;
  /// A k-step's latency over its issue cycles.
  double step_latency_factor = 1.97;
  double reduction_cycles_per_warp = 178;
  double refill_cycles = 1.06e+03;
  double sharpness = 2.31;
  double start_us = 1.17;
  /// If the SM has no room for the next kernel's CTAs to load their first weights.
  double no_overlap_us = 0.53;
  double grouped_start_us = 3.81;
  double prologue_us = 1;
  // A quantizer inside the kernel.
  double fused_start_us = 1.21;
  double fused_us_per_element = 8.29e-05;
};

double estimate_us(const Variant& variant, const Problem& problem, const Schedule& schedule,
                   const Target& target, const StreamingCosts& k = {});

}  // namespace quantgemm::cuda::streaming
