// Estimates a small-M launch.
#include "cuda/streaming/cost_model.hpp"

#include <array>

namespace quantgemm::cuda::streaming {
namespace {

constexpr int schedulers_per_sm = 4;

double get_bits_per_weight(const Format& format, int64_t k) {
  return format.bits() + double(info(format.scale).bits + info(format.zero_point).bits) /
                             double(format.block_k == whole ? k : format.block_k);
}

double estimate_step_cycles(const StreamingCosts& k, const Variant& variant, double tile_tokens) {
  const auto& [c, tile_channels] = variant;
  const std::array decode_cycles{k.int4_cycles, k.int4_chunk_cycles, k.nvfp4_cycles,
                                 k.mxfp4_cycles};
  const double fragment_cycles =
      c.multiplies_bytes()
          ? k.byte_cycles + k.byte_column_cycles * c.column_fragments
          : decode_cycles.at(std::size_t(c.decoder)) + k.column_cycles * c.column_fragments;
  const double cycles_per_token = c.fuses_prologue       ? 0
                                  : c.multiplies_bytes() ? k.byte_token_cycles
                                                         : k.token_cycles;
  return double(tile_channels) / mma_rows * fragment_cycles + cycles_per_token * tile_tokens;
}

double estimate_prologue_us(const StreamingCosts& k, const Config& c, const Problem& p,
                            double tiles_per_sm) {
  if (c.fuses_prologue)
    return k.fused_start_us + k.fused_us_per_element * double(p.m * p.k) * std::ceil(tiles_per_sm);
  return k.prologue_us *
         (int(p.quantizes_input() || upconverts_activations(c, p)) + int(p.has_permutation));
}

}  // namespace

double estimate_us(const Variant& variant, const Problem& p, const Schedule& schedule,
                   const Target& target, const StreamingCosts& k) {
  const auto& [c, tile_channels] = variant;
  const bool grouped = p.grouping != Grouping::none;
  const int warps = schedule.split_k;
  const double tiles = estimate_tile_count(p, {c.tokens(), tile_channels, tile_k});
  const auto rows = double(grouped ? p.expected_rows : p.batches * p.m);
  const double tile_tokens =
      std::min<double>(c.tokens(), rows * double(ceil_div(p.n, tile_channels)) / tiles);
  const double tiles_per_sm = tiles / target.device.processors;
  const int capacity =
      count_resident_ctas(c, make_launch_config(variant, p, schedule, target), target);
  const double waves =
      (std::ceil(tiles_per_sm / capacity) + std::max(1.0, tiles_per_sm / capacity)) / 2;

  const int64_t steps = ceil_div(p.k, tile_k);
  const auto warp_steps = double(ceil_div(steps, warps));
  const double step_cycles = estimate_step_cycles(k, variant, tile_tokens);
  const double issue_cycles =
      (grouped ? std::max(1.0, tiles_per_sm) : std::ceil(tiles_per_sm)) *
      (double(steps) * step_cycles + (grouped ? warps * k.grouped_tile_cycles : 0)) /
      schedulers_per_sm;
  const double latency_cycles = waves * (warp_steps * k.step_latency_factor * step_cycles +
                                         warps * k.reduction_cycles_per_warp);
  const double load_cycles = waves * std::max(0.0, warp_steps - stage_count) * k.refill_cycles;

  const auto matrices = double(p.weight_batches());
  const double used_matrices = grouped ? matrices * (1 - std::exp(-rows / matrices)) : matrices;
  const double memory_us = used_matrices * double(p.n * p.k) * get_bits_per_weight(p.b, p.k) / 8 /
                           (target.device.bytes_per_second / 1e6);
  const double cycles_per_us = get_cycles_per_us(target.device);
  const double resident_ctas = std::min<double>(capacity, std::ceil(tiles_per_sm));
  return combine_overlapping({(issue_cycles + latency_cycles) / cycles_per_us,
                              load_cycles / cycles_per_us, memory_us},
                             k.sharpness) +
         k.start_us +
         (grouped ? k.grouped_start_us
                  : k.no_overlap_us * std::clamp(2 - capacity / resident_ctas, 0.0, 1.0)) +
         estimate_prologue_us(k, c, p, tiles_per_sm);
}

}  // namespace quantgemm::cuda::streaming
