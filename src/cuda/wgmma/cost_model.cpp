// Estimates a dense launch's time when layers follow one another.
#include "cuda/wgmma/cost_model.hpp"

#include <cmath>

namespace quantgemm::cuda::wgmma {
namespace {

double cost_if(bool condition, double cost) { return condition ? cost : 0; }

struct DenseModel {
  const DenseCosts& k;
  const Config& c;
  const Problem& p;
  const LaunchConfig& launch;
  const Machine& machine;

  const Schedule& s = launch.scheduler.schedule();
  int cluster = launch.scheduler.cluster_size();
  double sm_count = machine.device.processors;
  double memory_bytes_per_us = machine.device.bytes_per_second / 1e6;
  double ctas = double(launch.scheduler.units()) * cluster;
  double usable_sms = machine.clusters.at(cluster) * cluster;
  double max_tiles = std::ceil(ctas / usable_sms);  ///< On one SM.
  double waves = std::ceil(max_tiles / launch.ctas_per_sm);
  double steps = double(round_up(ceil_div(ceil_div(p.k, c.tile_k), s.split_k), c.slices));
  int64_t readers = ceil_div(p.m, c.tokens());                   ///< Of each weight.
  int tokens = int(std::min<int64_t>(p.m, launch.tile_tokens));  ///< Of a whole tile.
  double weight_bytes = c.weight_layout().bytes();               ///< Of a stage.
  double token_bytes = tokens * c.activation_layout().row_bytes;
  /// Whether some CTAs cannot be resident until the previous kernel's have exited.
  bool starts_late = ctas > std::max((launch.ctas_per_sm - 1) * usable_sms, sm_count / 2);
  bool after_prologue = has_prologue(c, p);
  bool is_memory_bound = p.m <= 32 && !c.decodes();

  double estimate_total_us() const {
    return estimate_prologue_us() + estimate_start_us() +
           combine_overlapping({estimate_sm_us(), estimate_l2_us(), estimate_memory_us()},
                               is_memory_bound ? k.memory_bound_norm : k.total_norm);
  }

  double estimate_prologue_us() const {
    if (c.fuses_prologue) return k.fused_us + k.fused_us_per_element * double(p.m * p.k);
    return cost_if(after_prologue,
                   k.prologue_us +
                       k.prologue_us_per_element * double(p.batches * p.m * p.k) /
                           machine.relative_bandwidth() +
                       cost_if(p.splits_outliers || p.a.has_global_scale(), k.second_prologue_us));
  }

  double estimate_start_us() const {
    const double slots = launch.ctas_per_sm * usable_sms;
    const double early_ctas = std::clamp(after_prologue ? slots : slots - ctas, 0.0, ctas);
    const double early_bytes =
        early_ctas / double(readers) * std::min<double>(s.stages, steps) * weight_bytes;
    const double early_us = cost_if(p.preparation.settled, early_bytes / memory_bytes_per_us);
    // CTAs that fill most SMs alone keep the next kernel's from starting early.
    const double saturation =
        cost_if((is_memory_bound || c.decoder.has_integer_groups() || c.decodes_to_bytes()) &&
                    launch.ctas_per_sm == 1,
                std::pow(std::min(1.0, ctas / sm_count), k.saturation_exponent));
    return k.start_us / (1 + early_us / k.early_loads_us) +
           saturation * (after_prologue ? k.saturated_after_prologue_us : k.saturated_us) +
           estimate_cluster_us();
  }

  /// A cluster waits until all of its CTAs can be resident, which takes longer at high occupancy.
  double estimate_cluster_us() const {
    const double per_level_us = c.decodes()        ? k.decoding_cluster_level_us
                                : !is_memory_bound ? k.cluster_level_us
                                : after_prologue   ? k.prologue_cluster_level_us
                                                   : k.memory_bound_cluster_level_us;
    const double occupancy = std::min(1.0, ctas / (usable_sms * launch.ctas_per_sm));
    return cost_if(s.split_k > 1, k.split_us) +
           std::log2(cluster) * (per_level_us + k.full_cluster_level_us * occupancy * occupancy);
  }

  /// The arithmetic of one stage.
  double estimate_math_cycles(double concurrent_ctas) const {
    const double instructions =
        double(c.rows()) / block_rows * c.activation_layout().row_bytes / 32;
    // The slowest SM gains from a narrow last tile only if it gets one.
    const int part = c.columns / max_token_parts;
    const double columns = !c.narrows() ? c.columns
                           : max_tiles >= double(readers)
                               ? double(round_up(p.m, part)) / double(readers)
                               : round_up(tokens, part);
    const double tensor = columns / 2;
    if (c.decodes()) {
      const double promotion =
          cost_if(c.promotes(), k.promotion_cycles_per_column / (c.warpgroups * concurrent_ctas)) +
          cost_if(promotes_each_chunk(c, p), k.fine_scale_cycles_per_column);
      const double decoding =
          k.decode_cycles +
          cost_if(has_long_decoder(c),
                  c.decoder.element == Type::i8 ? k.decode_int8_cycles : k.decode_fp8_cycles) +
          (k.decode_cycles_per_column + promotion) * columns +
          k.decode_latency_cycles / (c.warpgroups * concurrent_ctas) +
          k.decode_stage_cycles * 16 / c.tile_k;
      return instructions * std::max(tensor * (c.promotes() ? k.promotion_slowdown : 1), decoding);
    }
    // Shared memory delivers 128 bytes per cycle, which bounds instructions of up to 64 columns.
    const double mma_cycles =
        instructions * (std::max(tensor, 16 + c.columns / 4.0) + k.row_operand_cycles);
    if (!c.promotes()) return mma_cycles;
    const double per_column = k.promotion_cycles_per_column +
                              cost_if(!has_coarse_scales(c, p), k.fine_scale_cycles_per_column);
    const double stall = cost_if(p.b.blocked(), k.block_scale_cycles) +
                         double(c.tile_k) / promotion_k * c.columns * per_column;
    return std::max(mma_cycles * (!p.b.blocked()            ? k.promotion_slowdown
                                  : has_coarse_scales(c, p) ? k.scaling_slowdown
                                                            : k.fine_scaling_slowdown),
                    (mma_cycles / c.warpgroups + c.row_blocks * stall) / concurrent_ctas);
  }

  double estimate_epilogue_cycles() const {
    const double elements = double(tokens) * c.channels();
    const double extra_cycles =
        cost_if(p.splits_outliers, waves * k.outlier_cycles) +
        max_tiles * elements / s.split_k * get_general_epilogue_cycles(p, launch.store_path);
    if (launch.stages_output()) {
      return extra_cycles + k.staged_cycles + (waves - 1) * k.further_tile_cycles +
             k.staged_cycles_per_element * elements +
             cost_if(!supports_tma_stores(p), max_tiles * k.copy_cycles_per_element * elements);
    }
    return extra_cycles +
           waves *
               ((c.decodes() ? k.decoding_buffered_cycles : k.buffered_cycles) +
                cost_if(!supports_tma_stores(p),
                        k.unaligned_cycles_per_element * elements / s.split_k / c.warpgroups) +
                cost_if(s.split_k > 1, k.split_cycles_per_element * elements * 2 / c.warpgroups));
  }

  /// The tiles that an SM may get beyond the mean, as CTAs are not spread evenly.
  double estimate_extra_tiles() const {
    const double load = ctas / sm_count;
    const double colocation =
        c.decodes()
            ? (after_prologue ? k.decoding_colocation_after_prologue : k.decoding_colocation * load)
            : cost_if(after_prologue, k.colocation_after_prologue * load);
    return cost_if(max_tiles < launch.ctas_per_sm,
                   colocation * (cluster > 1 ? k.cluster_colocation_factor : 1));
  }

  /// One stage of each of the `concurrent_ctas` on an SM.
  double estimate_step_cycles(double concurrent_ctas) const {
    const double latency = c.decodes() ? k.decoding_latency_cycles : k.load_latency_cycles;
    return combine_overlapping({concurrent_ctas * estimate_math_cycles(concurrent_ctas),
                                latency / (s.stages - 1), k.issue_cycles},
                               k.step_norm);
  }

  double estimate_sm_us() const {
    const double concurrent_ctas = std::min<double>(max_tiles, launch.ctas_per_sm);
    const double last_wave_ctas = max_tiles - (waves - 1) * launch.ctas_per_sm;
    const double step = (waves - 1 + estimate_extra_tiles() / concurrent_ctas) *
                            estimate_step_cycles(concurrent_ctas) +
                        estimate_step_cycles(last_wave_ctas);
    return (steps * step + estimate_epilogue_cycles()) / machine.cycles_per_us() +
           cost_if(after_prologue && !starts_late && launch.ctas_per_sm == 1,
                   k.few_ctas_after_prologue_us);
  }

  double estimate_l2_us() const {
    const double valid_fraction = double(p.m) / double(round_up(readers, s.cluster_m) * tokens);
    // The L2 cache's bandwidth grows with the SMs' ports and their clock.
    return ctas * steps / (machine.relative_sm_count() * machine.relative_clock()) *
           (weight_bytes / s.cluster_m / k.l2_weight_bytes_per_us +
            valid_fraction * token_bytes / s.cluster_n / k.l2_token_bytes_per_us);
  }

  double estimate_memory_us() const {
    const double weights = double(p.batches * p.n * p.k) * get_bytes_per_weight(p.b);
    const double rereads = 1 - 1 / double(ceil_div(readers, s.cluster_m));
    const double bytes = weights * (1 + k.reread_fraction * rereads) +
                         k.output_fraction * 2 * double(p.batches * p.m * p.n);
    // Half of the SMs cannot saturate DRAM, unless the next kernel's early loads overlap.
    const double sm_bandwidth = std::min(ctas, sm_count) * machine.relative_clock() *
                                (starts_late ? k.sm_bytes_per_us : k.early_sm_bytes_per_us);
    return std::max((is_memory_bound ? k.memory_bound_time_factor : k.memory_time_factor) * bytes /
                        memory_bytes_per_us,
                    weights / sm_bandwidth) +
           cost_if(!launch.stages_output(), (waves - 1) * k.memory_wave_us);
  }
};

}  // namespace

double estimate_us(const Config& config, const Problem& problem, const LaunchConfig& launch,
                   const Machine& machine, const Costs& costs) {
  const auto select = [&](const auto& common, const auto& int4, const auto& bytes) -> const auto& {
    return config.decodes_to_bytes() ? bytes : config.decoder.has_integer_groups() ? int4 : common;
  };
  if (problem.grouping == Grouping::none) {
    const DenseCosts& dense = select(costs.dense, costs.int4_dense, costs.byte_dense);
    return DenseModel{dense, config, problem, launch, machine}.estimate_total_us();
  }
  return estimate_grouped_us(select(costs.grouped, costs.int4_grouped, costs.byte_grouped), config,
                             problem, launch, machine);
}

}  // namespace quantgemm::cuda::wgmma
