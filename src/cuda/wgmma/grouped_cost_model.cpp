// Estimates a grouped launch, whose group sizes the host does not know.
#include <cmath>

#include "cuda/wgmma/cost_model.hpp"

namespace quantgemm::cuda::wgmma {
namespace {

/// The fraction of groups that are not empty. Experts differ in popularity about as a gamma
/// distribution of shape 4 does.
double estimate_active_fraction(double mean_rows) { return 1 - std::pow(1 + mean_rows / 4, -4); }

/// How many tiles of `height` rows a group takes on average.
double estimate_tiles_per_group(double mean_rows, double height) {
  if (mean_rows > 2 * height) return mean_rows / height + 0.5;
  double tiles = estimate_active_fraction(mean_rows);
  // The probability of needing each further one, by a log-logistic curve of about the same spread.
  for (int full = 1; full < 8; ++full)
    tiles += 1 / (1 + std::pow(full * height / (0.9 * mean_rows), 3.4));
  return tiles;
}

/// The arithmetic of one stage with instructions of `columns`.
double estimate_math_cycles(const GroupedCosts& k, const Config& c, const Problem& p,
                            double columns, double concurrent_ctas) {
  const double concurrency = std::pow(concurrent_ctas, k.concurrency_exponent);
  const double instructions = double(c.rows()) / block_rows * c.activation_layout().row_bytes / 32;
  if (c.decodes()) {
    const double decoding =
        k.decode_cycles + (has_long_decoder(c) ? k.decode_8bit_cycles : 0) +
        (promotes_each_chunk(c, p) ? k.fine_scale_cycles_per_column * columns : 0) +
        k.decode_cycles_per_column * columns;
    return instructions * std::max({columns / 2 * k.decode_slowdown, decoding,
                                    k.decode_latency_cycles / (c.warpgroups * concurrent_ctas)}) +
           k.decode_stage_cycles / concurrency;
  }
  const double mma_cycles =
      instructions * (std::max(columns / 2, 16 + columns / 4) + k.instruction_cycles);
  if (!c.promotes()) return mma_cycles;
  const double stall =
      k.promotion_cycles + double(c.tile_k) / promotion_k * columns *
                               (1 + (has_coarse_scales(c, p) ? 0 : k.fine_scale_cycles_per_column));
  return std::max(mma_cycles * (!p.b.blocked()            ? k.promotion_slowdown
                                : has_coarse_scales(c, p) ? k.scaling_slowdown
                                                          : k.fine_scaling_slowdown),
                  (mma_cycles / c.warpgroups + c.row_blocks * stall) / concurrency);
}

}  // namespace

double estimate_grouped_us(const GroupedCosts& k, const Config& c, const Problem& p,
                           const LaunchConfig& launch, const Machine& machine) {
  const Schedule& s = launch.scheduler.schedule();
  const int cluster = launch.scheduler.cluster_size();
  const auto groups = double(p.groups);
  const double mean_rows = double(std::max<int64_t>(p.expected_rows, 1)) / groups;
  const double token_units = estimate_tiles_per_group(mean_rows, c.tokens() * s.cluster_m);
  const double tiles =
      groups * token_units * double(ceil_div(p.n, c.channels() * s.cluster_n)) * cluster;
  // CTAs that multicast weights run at the rate of the one with more tokens.
  const double part = double(c.tokens()) / c.token_parts();
  const double tokens =
      std::min<double>(c.tokens(), part * estimate_tiles_per_group(mean_rows, part) / token_units);

  const double load = tiles / (machine.clusters.at(cluster) * cluster);
  const double concurrent_ctas = std::clamp<double>(load, 1, launch.ctas_per_sm);
  const double concurrency = std::pow(concurrent_ctas, k.concurrency_exponent);
  const double max_tiles = load < 1
                               ? 1 + k.extra_tiles * load * load
                               : load + k.imbalance_tiles +
                                     k.imbalance_tiles_per_cta *
                                         (load > launch.ctas_per_sm ? launch.ctas_per_sm - 1 : 0);
  const auto get_load_bytes = [&](double bytes, int multicast_size) {
    return bytes * (multicast_size > 1 ? 1 - k.multicast_saving : 1);
  };
  const double stage_bytes = get_load_bytes(c.weight_layout().bytes(), s.cluster_m) +
                             get_load_bytes(tokens * c.activation_layout().row_bytes, s.cluster_n);
  const double step = combine_overlapping(
      {estimate_math_cycles(k, c, p, c.narrows() ? tokens : c.columns, concurrent_ctas),
       stage_bytes / k.load_bytes_per_cycle,
       k.load_latency_cycles / (s.stages - 1) / concurrent_ctas},
      k.step_norm);
  const double steps = double(round_up(ceil_div(ceil_div(p.k, c.tile_k), s.split_k), c.slices));
  const double elements =
      (c.narrows() || !launch.stages_output() ? tokens : c.tokens()) * c.channels();
  const double epilogue = k.tile_cycles +
                          elements * (launch.stages_output() ? k.tile_cycles_per_element
                                                             : k.buffered_cycles_per_element) +
                          elements * get_general_epilogue_cycles(p, launch.store_path);
  // A kernel that is not persistent pays each CTA's start, also for one with no work.
  const double waves = double(launch.clusters) / machine.clusters.at(cluster) / launch.ctas_per_sm;
  const double compute = (max_tiles * (steps * step + epilogue / concurrency) +
                          std::max(waves - 1, 0.0) * k.cta_start_cycles) /
                         machine.cycles_per_us();

  const double active = estimate_active_fraction(mean_rows);
  const double weight_bytes = get_bytes_per_weight(p.b);
  const double bytes =
      groups *
      (double(p.n * p.k) * weight_bytes * (active + k.reread_fraction * (token_units - active)) +
       mean_rows * (double(p.k) * c.activation_layout().row_bytes / c.tile_k + 2 * double(p.n)));
  const double memory = combine_overlapping(
      {bytes / machine.device.bytes_per_second * 1e6,
       bytes / tiles * max_tiles / (k.sm_bytes_per_us * machine.relative_clock())},
      k.memory_norm);
  const double fixed_us =
      k.start_us + (launch.ctas_per_sm == 1 && load > 0.5 ? k.saturated_us : 0) +
      (launch.stages_output() ? k.staged_us : 0) + (s.split_k > 1 ? k.split_us : 0) +
      (load > launch.ctas_per_sm ? k.second_tile_us : 0) +
      (c.decodes() ? 0 : k.last_tile_us_per_channel * c.channels());
  // An SM's only CTA loads nothing during its epilogue, and multicasting CTAs wait for each other.
  const double stalls = k.stall_fraction * epilogue / (steps * step + epilogue) / concurrency +
                        (launch.scheduler.multicast_size() > 1 ? k.multicast_stall_fraction : 0);
  return combine_overlapping({compute, memory * (1 + stalls)}, k.total_norm) + fixed_us;
}

}  // namespace quantgemm::cuda::wgmma
