// Estimates a launch's time in microseconds. The constants are fitted to `quantgemm bench --sweep`
// for sm80 code on an H100; other GPUs differ in tensor core rate, SM count, clock and bandwidth.
#include <cmath>

#include "backend/kernel_arguments.hpp"
#include "cuda/mma/planner.hpp"

namespace quantgemm::cuda::mma {
namespace {

constexpr double l2_bytes_per_cycle = 55;
constexpr double load_latency_cycles = 1270;
constexpr double cycles_per_instruction = 1.23;
constexpr double barrier_cycles = 230;
// Warps that prefetch fragments hide more of it behind the longer steps of a large tile.
constexpr double large_barrier_cycles = 160;
constexpr double tile_cycles = 3600;
constexpr double cycles_per_output = 0.25;
constexpr double memory_factor = 1.11;
constexpr double start_us = 3;
constexpr double pass_us = 1.6;
constexpr double outlier_us = 1.8;
constexpr double unaligned_factor = 3;
// The Hopper kernels' estimates run high where memory bounds both families, and they win there.
constexpr double hopper_margin = 1.15;
// How sharply the slowest of overlapping activities hides the others.
constexpr double step_sharpness = 5;
constexpr double total_sharpness = 3.1;

/// An SM's 16-bit multiply-adds per cycle through `mma.sync`.
double get_tensor_rate(int capability) {
  return capability == 80 ? 1024 : capability >= 90 && capability < 120 ? 1350 : 512;
}

/// For each pair of elements that a thread decodes.
double count_decode_instructions(const Config& c) {
  if (c.decodes_to_bytes()) return 3;
  if (c.has_groups()) return c.width_ratio() == 4 ? 5 : 8;
  if (c.has_fp4_weights()) return c.has_fp8_scales() ? 5.5 : 6;
  if (is_fp8(c.weights) && !(is_fp8(c.math) && c.has_fp8_instruction()))
    return (c.capability < 89 ? 6 : 2) + (c.promotes() ? 0 : 2);
  return c.width_ratio() == 2 ? 5.5 : 0;
}

/// The cycles of one step on an SM that `resident_ctas` CTAs share.
double estimate_step_cycles(const Config& c, const Problem& p, int stages, double resident_ctas,
                            const Target& target) {
  const bool eight_bits = is_integer_code(c.math) || (is_fp8(c.math) && c.has_fp8_instruction());
  const double tensor = double(c.tokens) * c.channels * c.tile_k() /
                        (get_tensor_rate(target.device.capability) * (eight_bits ? 2 : 1));
  const int decoded_rows = c.warp_channels + (is_fp8(c.math) ? c.warp_tokens : 0);
  const double instructions =
      count_decode_instructions(c) * decoded_rows * c.warp_k() / 64 +
      (c.promotes() ? c.warp_channels * c.warp_tokens / 12.0 : 0) +
      (c.has_groups() ? c.warp_channels * c.warp_tokens / 32.0 * c.warp_k() / group_block_k : 0);
  const double filled = std::min(1.0, double(p.m) / c.tokens);
  const double bytes = c.weight_layout().bytes() + filled * c.token_layout().bytes();
  const bool aligned = p.b_aligned && gets_aligned_activations(p);
  const double barrier =
      c.is_large() && c.prefetches_fragments() ? large_barrier_cycles : barrier_cycles;
  return combine_overlapping(
             {tensor + cycles_per_instruction * instructions * c.threads() / 128 +
                  barrier / resident_ctas,
              bytes / l2_bytes_per_cycle, load_latency_cycles / (stages - 1) / resident_ctas},
             step_sharpness) *
         (aligned ? 1 : unaligned_factor);
}

}  // namespace

double estimate_us(const Config& c, const Problem& p, int stages, const Target& target) {
  const double tiles = std::max(1.0, estimate_tile_count(p, c.tile()));
  const double waves = std::ceil(tiles / target.device.processors);
  const double resident_ctas = std::min<double>(waves, get_resident_ctas(c, stages, target));
  const double outputs = double(std::min<int64_t>(p.m, c.tokens)) * c.channels;
  const double cycles = double(ceil_div(p.k, c.tile_k())) *
                            estimate_step_cycles(c, p, stages, resident_ctas, target) +
                        (tile_cycles + cycles_per_output * outputs) / resident_ctas;

  const bool grouped = p.grouping != Grouping::none;
  const auto rows = double(grouped ? p.expected_rows : p.batches * p.m);
  const double bytes_per_us = target.device.bytes_per_second / 1e6;
  const double weights = std::min(rows, double(p.weight_batches())) * double(p.n * p.k);
  const double activations = rows * double(p.k) * info(c.math).bits / 8;
  const double bytes = weights * (c.has_fp4_weights() ? 4.5 : info(c.weights).bits) / 8 +
                       activations + 2 * rows * double(p.n);
  // Quantizing or upconverting takes one pass over the activations, and LLM.int8 one more.
  const double pass = pass_us + (activations + 2 * rows * double(p.k)) / bytes_per_us;
  const double passes = (grouped ? pass_us : 0) +
                        (p.quantizes_input() || upconverts_activations(c, p) ? pass : 0) +
                        (p.splits_outliers ? pass + outlier_us : 0);
  const double cycles_per_us = get_cycles_per_us(target.device);
  const double total =
      combine_overlapping({waves * cycles / cycles_per_us, memory_factor * bytes / bytes_per_us},
                          total_sharpness) +
      start_us + passes;
  return total * (c.capability == 90 ? hopper_margin : 1);
}

}  // namespace quantgemm::cuda::mma
