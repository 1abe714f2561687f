// The constants of the cost models, for the reference GPU. bench/tuner/fit_costs.py fits them
// jointly, so they are not meaningful one by one. `Machine` scales them to other GPUs.
#pragma once

#include "cuda/wgmma/planner.hpp"

namespace quantgemm::cuda::wgmma {

/// With an allowance for the scales of 4-bit formats.
inline double get_bytes_per_weight(const Format& format) {
  return format.bits() == 4 ? 0.5625 : format.bits() / 8.0;
}

/// What each element costs beyond scales and a bias, where it goes through `run_epilogue`.
inline double get_general_epilogue_cycles(const Problem& p, StorePath path) {
  if ((has_plain_arithmetic(p) && !p.has_c) || may_stage_residual(p, path)) return 0;
  return is_quantized(p.d.element) ? 3.5 : 0.8;
}

/// Whether a stage holds several integer groups, which an 8-bit mainloop promotes one by one.
inline bool promotes_each_chunk(const Config& c, const Problem& p) {
  return c.decodes_to_bytes() && c.decoder.has_integer_groups() &&
         GroupLayout(c, p.b, p.k).groups > 1;
}

/// Whether the decoder handles 8-bit floats, or takes 8-bit integers: both cost more instructions.
inline bool has_long_decoder(const Config& c) { return !c.decoder.is_4bit() || is_fp8(c.mma); }

struct DenseCosts {
  // Cycles of one instruction.
  double row_operand_cycles = 1.55;
  double decode_cycles = 13.2;
  double decode_int8_cycles = 11.1;
  double decode_fp8_cycles = 8.59;
  double decode_cycles_per_column = 0.238;
  double decode_latency_cycles = 29.1;
  double decode_stage_cycles = 96.4;
  // Promotion: its slowdown of the tensor cores, and a warpgroup's stall between two blocks of K.
  double promotion_slowdown = 0.965;
  double scaling_slowdown = 1.08;
  double fine_scaling_slowdown = 1.39;
  double promotion_cycles_per_column = 0.12;
  double block_scale_cycles = 36.2;
  double fine_scale_cycles_per_column = 1.97;
  // A CTA's loads.
  double load_latency_cycles = 898;
  double decoding_latency_cycles = 419;
  double issue_cycles = 156;
  // The L2 cache and the memory.
  double l2_weight_bytes_per_us = 1.15e+07;
  double l2_token_bytes_per_us = 1.62e+07;
  double reread_fraction = 0.967;
  double output_fraction = 0.144;
  double memory_time_factor = 0.756;
  double memory_bound_time_factor = 0.547;
  double sm_bytes_per_us = 6.99e+04;
  double early_sm_bytes_per_us = 1.2e+05;
  double memory_wave_us = 1.09;
  // A tile's epilogue.
  double staged_cycles = 2.63e+03;
  double further_tile_cycles = 1.16e+03;
  double staged_cycles_per_element = 0.0899;
  double buffered_cycles = 1.46e+03;
  double decoding_buffered_cycles = 2.52e+03;
  double split_cycles_per_element = 0.436;
  double copy_cycles_per_element = 0.0788;
  double unaligned_cycles_per_element = 1.84;
  double outlier_cycles = 2.7e+03;
  // CTAs that could have an SM each, but may be scheduled on the same one.
  double colocation_after_prologue = 0.363;
  double decoding_colocation = 0.303;
  double decoding_colocation_after_prologue = 0.275;
  double cluster_colocation_factor = 1.46;
  // Launch latency, which early weight loads can hide. A cluster level is a factor of two in size.
  double start_us = 0.737;
  double early_loads_us = 0.299;
  double few_ctas_after_prologue_us = 0.217;
  double saturation_exponent = 14.3;
  double saturated_us = 0.901;
  double saturated_after_prologue_us = 1.12;
  double memory_bound_cluster_level_us = 0.641;
  double cluster_level_us = 0.743;
  double decoding_cluster_level_us = 0.277;
  double full_cluster_level_us = 0.311;
  double split_us = 0.412;
  double prologue_cluster_level_us = 0.152;
  // The prologue's kernels.
  double prologue_us = 0.995;
  double prologue_us_per_element = 6.84e-07;
  double second_prologue_us = 2.33;
  // A quantizer inside the kernel.
  double fused_us = 0.586;
  double fused_us_per_element = 0.000162;
  // The norms of `combine_overlapping`.
  double step_norm = 1.7;
  double total_norm = 2.26;
  double memory_bound_norm = 1.43;
};

struct GroupedCosts {
  // Cycles of one instruction.
  double instruction_cycles = 9.77;
  double decode_slowdown = 0.914;
  double decode_8bit_cycles = 24.2;
  double decode_latency_cycles = 49.8;
  double decode_cycles = 33;
  double decode_cycles_per_column = 0.225;
  double decode_stage_cycles = 57.8;
  double promotion_slowdown = 0.848;
  double scaling_slowdown = 1.11;
  double fine_scaling_slowdown = 1.84;
  double promotion_cycles = 5.15;
  double fine_scale_cycles_per_column = 0.191;
  // Loads.
  double load_latency_cycles = 1.63e+03;
  double load_bytes_per_cycle = 60.2;
  double multicast_saving = 0.104;
  double sm_bytes_per_us = 2.66e+05;
  double stall_fraction = 0.28;
  double multicast_stall_fraction = 0.0651;
  double reread_fraction = 0.0402;
  // A tile's epilogue, and the start of a CTA that has only one.
  double tile_cycles = 822;
  double tile_cycles_per_element = 0.0911;
  double buffered_cycles_per_element = 1.05;
  double cta_start_cycles = 5.45e+03;
  // CTAs on one SM hide each other's stalls, but finish less evenly.
  double concurrency_exponent = 1.27;
  double extra_tiles = 0.181;
  double imbalance_tiles = 0.52;
  double imbalance_tiles_per_cta = 1.03;
  // Fixed times, and the end of the last tile, when DRAM is idle.
  double last_tile_us_per_channel = 0.0135;
  double second_tile_us = 0.399;
  double saturated_us = 0.738;
  double staged_us = 1.59;
  double start_us = 1.43;
  double split_us = 3.1;
  // The norms of `combine_overlapping`.
  double step_norm = 2.69;
  double memory_norm = 6.78;
  double total_norm = 3.4;
};

struct Costs {
  DenseCosts dense;
  GroupedCosts grouped;
  // The INT4 kernels have other tiles and occupancies, and were measured on an H200.
  DenseCosts int4_dense{
      .decode_cycles = 12.6,
      .decode_cycles_per_column = 0.254,
      .decode_latency_cycles = 17,
      .decode_stage_cycles = 117,
      .decoding_latency_cycles = 675,
      .l2_weight_bytes_per_us = 5.08e+07,
      .l2_token_bytes_per_us = 3.75e+07,
      .memory_time_factor = 0.307,
      .staged_cycles = 3.77e+03,
      .further_tile_cycles = 2.26e+03,
      .staged_cycles_per_element = 0.00594,
      .decoding_buffered_cycles = 2.16e+03,
      .split_cycles_per_element = 0.361,
      .decoding_colocation = 0.299,
      .cluster_colocation_factor = 1.03,
      .start_us = 0.0235,
      .early_loads_us = 0.0502,
      .saturation_exponent = 2.59,
      .saturated_us = 1.7,
      .decoding_cluster_level_us = 0.601,
      .full_cluster_level_us = 0.273,
      .split_us = 0.0315,
  };
  GroupedCosts int4_grouped{
      .decode_slowdown = 0.675,
      .decode_latency_cycles = 28.2,
      .decode_cycles = 19.3,
      .decode_cycles_per_column = 0.139,
      .decode_stage_cycles = 254,
      .load_latency_cycles = 1.22e+03,
      .load_bytes_per_cycle = 68.4,
      .multicast_saving = 0.258,
      .multicast_stall_fraction = 0.00942,
      .tile_cycles = 1.28e+03,
      .tile_cycles_per_element = 0.263,
      .concurrency_exponent = 0.529,
      .imbalance_tiles = 0.877,
      .imbalance_tiles_per_cta = 0.29,
      .start_us = 0.955,
      .split_us = 0.0406,
  };
  // Those that decode 4-bit weights to 8 bits, measured on an H100.
  DenseCosts byte_dense{
      .decode_cycles = 11.9,
      .decode_fp8_cycles = 39.6,
      .decode_cycles_per_column = 0.244,
      .decode_latency_cycles = 3.36,
      .decode_stage_cycles = 58.8,
      .promotion_slowdown = 1.2,
      .promotion_cycles_per_column = 0.777,
      .fine_scale_cycles_per_column = 0.9,
      .decoding_latency_cycles = 1.59e+03,
      .l2_weight_bytes_per_us = 1.36e+07,
      .l2_token_bytes_per_us = 1.6e+07,
      .memory_time_factor = 1.05,
      .staged_cycles = 3.2e+03,
      .further_tile_cycles = 627,
      .staged_cycles_per_element = 0.0313,
      .decoding_buffered_cycles = 1.96e+03,
      .split_cycles_per_element = 0.378,
      .decoding_colocation_after_prologue = 0.233,
      .cluster_colocation_factor = 0.82,
      .start_us = 0.104,
      .early_loads_us = 0.0798,
      .saturation_exponent = 0.312,
      .saturated_after_prologue_us = 0.121,
      .decoding_cluster_level_us = 0.883,
      .full_cluster_level_us = 0.163,
      .split_us = 0.0365,
      .prologue_us = 1.99,
      .prologue_us_per_element = 1.93e-07,
      .step_norm = 1.66,
      .total_norm = 2.59,
  };
  GroupedCosts byte_grouped{
      .decode_slowdown = 1.2,
      .decode_8bit_cycles = 12.2,
      .decode_latency_cycles = 14.5,
      .decode_cycles = 6.23,
      .decode_cycles_per_column = 0.541,
      .decode_stage_cycles = 246,
      .fine_scale_cycles_per_column = 0.9,
      .load_latency_cycles = 2.07e+03,
      .load_bytes_per_cycle = 53.9,
      .multicast_saving = 0.665,
      .multicast_stall_fraction = 0.00266,
      .tile_cycles = 640,
      .tile_cycles_per_element = 0.0317,
      .concurrency_exponent = 1.18,
      .imbalance_tiles = 0.708,
      .imbalance_tiles_per_cta = 1.6,
      .start_us = 5.59,
      .split_us = 0.174,
  };
};

double estimate_grouped_us(const GroupedCosts& k, const Config& c, const Problem& p,
                           const LaunchConfig& launch, const Machine& machine);
double estimate_us(const Config& config, const Problem& problem, const LaunchConfig& launch,
                   const Machine& machine, const Costs& costs = {});

}  // namespace quantgemm::cuda::wgmma
