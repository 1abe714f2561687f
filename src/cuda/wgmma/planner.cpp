#include "cuda/wgmma/planner.hpp"

#include <bit>

#include "base/require.hpp"
#include "cuda/quantize/resident_rows.hpp"
#include "cuda/quantize/upconvert.hpp"
#include "format/limits.hpp"

namespace quantgemm::cuda::wgmma {
namespace {

constexpr int reserved_shared_bytes = 1024;  // By CUDA, for each CTA.
/// Up to this many groups, a warp lists the segments faster than a separate kernel would.
constexpr int max_groups_listed_in_cta = 512;

/// Whether wgmma reads both operands as they are stored, in an 8-bit type.
bool has_8bit_operands(const Problem& p) {
  return p.a.bits() == 8 && p.b.bits() == 8 && !p.b.has_integer_groups() &&
         is_integer_code(p.a.element) == is_integer_code(p.b.element);
}

const char* check_promotion_support(const Problem& p) {
  if (!has_8bit_operands(p) || accumulates_integers(p.a, p.b))
    return "it multiplies FP8 by FP8, or INT8 by INT8 with block scales";
  const auto is_supported = [](const Format& format) {
    return format.scale == Type::f32 && format.block_k == promotion_k &&
           std::has_single_bit(unsigned(format.block_rows));
  };
  if ((p.a.blocked() || p.b.blocked()) && !(is_supported(p.a) && is_supported(p.b)))
    return "block scales must be f32 on both operands, over 128 of K and a power of two of rows";
  return nullptr;
}

const char* check_decoder_support(const WeightDecoder& decoder, const Problem& p) {
  const bool supports_scales = decoder.has_integer_groups() ? p.b.has_integer_groups()
                               : p.b.blocked()
                                   ? p.b.scale == decoder.scale && !p.b.has_integer_groups()
                                   : !decoder.is_4bit();
  if (p.b.element != decoder.element || !supports_scales)
    return "it decodes weights of another format";
  if (!decoder.has_integer_groups()) return nullptr;
  if (p.b.block_k != whole && p.b.block_k < p.k && !std::has_single_bit(unsigned(p.b.block_k)))
    return "the group size must be a power of two or the whole row";
  return nullptr;
}

/// Whether a decoder converts the weights exactly to the 8-bit type of the activations.
bool has_byte_decoder(const Problem& p) {
  if (!has_8bit_decoder_operands(p)) return false;
  if (p.a.element == Type::i8) return p.b.has_integer_groups();
  return p.b.has_exponent_scales() || (p.b.has_integer_groups() && !p.b.has_zero_points());
}

const char* check_decoding_support(const Config& c, const Problem& p) {
  if (const char* reason = check_decoder_support(c.decoder, p)) return reason;
  if (c.decodes_to_bytes()) {
    return has_byte_decoder(p) && p.a.element == c.mma
               ? nullptr
               : "it needs packed weights, and aligned activations of its type without block "
                 "scales";
  }
  if (accumulates_integers(p.a, p.b) || check_promotion_support(p) == nullptr ||
      has_byte_decoder(p))
    return "an 8-bit instruction takes both operands";
  if (c.decoder.has_integer_groups() && is_quantized(p.a.element))
    return "it rounds decoded weights, so activations must be 16-bit";
  if ((is_quantized(p.a.element) ? Type::bf16 : p.a.element) != c.mma)
    return "the activations need another MMA type";
  if (const char* reason = check_exact_decoding(c.mma, p)) return reason;
  if (p.batch_invariant && c.slices > 1) return "its slices of K change the summation order";
  return nullptr;
}

const char* check_operand_support(const Config& c, const Problem& p) {
  if (c.decodes()) return check_decoding_support(c, p);
  const bool has_mma_type = p.a.element == c.mma && p.b.element == c.mma;
  if (c.promotes()) {
    if (const char* reason = check_promotion_support(p)) return reason;
    return has_mma_type || c.supports_all_8bit_types() ? nullptr
                                                       : "this tile is compiled for E4M3 alone";
  }
  if (is_float(c.mma)) return has_mma_type ? nullptr : "it multiplies other types";
  return accumulates_integers(p.a, p.b)
             ? nullptr
             : "it multiplies INT8 by INT8, with scales per row or tensor";
}

StorePath select_store_path(const Config& c, const Problem& p, const Schedule& schedule) {
  if (!c.can_stage_output() || schedule.split_k > 1) return StorePath::buffered;
  const bool is_plain = has_plain_arithmetic(p) && !p.has_c;
  if (is_plain && is_half(p.d.element) &&
      (supports_tma_stores(p) || p.activation == Activation::none))
    return StorePath::staged;
  if (!c.can_stage_any_output() || !supports_tma_stores(p)) return StorePath::buffered;
  return is_plain ? StorePath::staged : StorePath::staged_general;
}

int get_epilogue_bytes(const Config& c, const Problem& p, StorePath path) {
  if (path == StorePath::buffered) return c.accumulator_bytes();
  return get_staging_layout(p).get_buffer_bytes(c) +
         (path == StorePath::staged_general ? c.warpgroups * c.subtile_bytes() : 0);
}

int get_pipeline_bytes(const Config& c, const Problem& p, int stages) {
  const int scale_bytes =
      c.decoder.has_integer_groups() ? GroupLayout(c, p.b, p.k).stage_bytes : c.stage_scale_bytes();
  return round_up(stages * (c.stage_bytes() + scale_bytes), 1024);
}

/// Where instructions narrow, dense tiles split the tokens evenly, so they take equal times.
TileShape balance_tile(const Config& c, const Problem& problem) {
  TileShape tile = c.tile();
  if (c.narrows() && problem.grouping == Grouping::none && problem.m > tile.tokens) {
    const int64_t mean_tokens = ceil_div(problem.m, ceil_div(problem.m, tile.tokens));
    tile.tokens = int(round_up(mean_tokens, tile.tokens / c.token_parts()));
  }
  return tile;
}

/// The checker and the autotuner run a block-scaled output's schedule with an FP32 output too. So
/// both get the schedules of the one among them whose epilogue takes the most shared memory.
Problem get_sizing_problem(Problem problem) {
  if (problem.activation == Activation::none &&
      (is_quantized(problem.d.element) || problem.d == formats::f32)) {
    problem.d = formats::f32;
    problem.d_aligned = problem.has_c = true;
  }
  return problem;
}

std::string get_arithmetic_name(const Config& c) {
  if (c.decoder.is_fp4()) return std::format("{}_{}_{}", c.decoder.element, c.decoder.scale, c.mma);
  if (c.decodes()) return std::format("{}_{}", c.decoder.element, c.mma);
  if (c.outliers) return "outliers";
  if (c.promotes()) return "promoting";
  return c.has_integer_accumulators() ? "integer" : std::format("{}", c.mma);
}

}  // namespace

std::string get_kernel_name(const Config& c) {
  return std::format("wgmma_{}_{}x{}x{}_w{}{}{}", get_arithmetic_name(c), c.tokens(), c.channels(),
                     c.tile_k, c.warpgroups, c.swapped ? "_swapped" : "",
                     c.fuses_prologue ? "_fused" : "");
}

const char* check_support(const Config& c, const Problem& p) {
  if (const char* reason = check_operand_support(c, p)) return reason;
  if (const char* reason = c.fuses_prologue ? check_resident_rows(p) : nullptr) return reason;
  if (p.splits_outliers != c.outliers) return "LLM.int8 has separate kernels";
  if (p.splits_outliers && !is_half(p.input)) return "outliers must be f16 or bf16";
  if (p.grouping == Grouping::general) return "TMA needs each matrix described on the host";
  if (p.transposed_output) return "it stores scale blocks along N only";
  if (p.weight_batches() * p.m * p.n * p.k == 0) return "TMA cannot describe an empty matrix";
  if (p.batches > 65535 || p.k > 1 << 24) return "it takes at most 65535 batches and K up to 2^24";
  if (!p.b_aligned || !(gets_aligned_activations(p) || c.decodes()))
    return "TMA needs contiguous rows that start at multiples of 16 bytes";
  if (is_quantized(p.d.element) && c.channels() % 32 != 0)
    return "its tile would split the output's blocks";
  return nullptr;
}

bool supports_tma_stores(const Problem& p) {
  // TMA writes the whole last 16 bytes of a row, even where the row ends inside them. The swizzle
  // needs boxes whose width is a power of two, which FP6 does not give.
  return p.d_aligned && p.n * get_staging_layout(p).channel_bits % 128 == 0 &&
         std::has_single_bit(unsigned(p.d.bits()));
}

bool has_plain_arithmetic(const Problem& p) {
  const bool has_sigmoid_gate = p.activation != Activation::geglu && is_half(p.d.element);
  return !is_quantized(p.d.element) && !p.has_zero_points && !p.has_weight_sums &&
         (p.activation == Activation::none || has_sigmoid_gate);
}

bool may_stage_residual(const Problem& p, StorePath path) {
  return path == StorePath::staged_general && p.has_c && has_plain_arithmetic(p) &&
         is_half(p.d.element);
}

StagingLayout get_staging_layout(const Problem& p) {
  return {p.d.bits(), p.activation == Activation::none ? p.d.bits() : p.d.bits() / 2};
}

bool upconverts_activations(const Config& c, const Problem& p) {
  return c.decodes() && (is_quantized(p.a.element) || !(p.a_aligned || p.has_permutation) ||
                         reorders_activations(p));
}

bool has_coarse_scales(const Config& c, const Problem& p) {
  if (!p.b.blocked()) return true;
  // Contiguous groups may start inside a block of tokens.
  return c.swapped ? c.has_coarse_scales(p.a) && !is_contiguous(p.grouping)
                   : c.has_coarse_scales(p.b);
}

bool has_prologue(const Config& c, const Problem& p) {
  return !c.fuses_prologue &&
         (p.quantizes_input() || p.has_permutation || upconverts_activations(c, p));
}

Pacing compute_pacing(const Config& c, const Problem& problem, const LaunchConfig& launch,
                      const Machine& machine) {
  const Scheduler& scheduler = launch.scheduler;
  const int64_t max_resident_ctas = int64_t{launch.ctas_per_sm} * machine.device.processors;
  const int64_t ctas = scheduler.units() * scheduler.cluster_size();
  const int64_t rows = problem.grouping == Grouping::none
                           ? problem.m
                           : ceil_div(problem.expected_rows, problem.groups);
  const int64_t readers = std::max<int64_t>(1, ceil_div(rows, c.tokens()));
  const double bytes_per_step =
      double(c.weight_layout().bytes() * std::min(ctas, max_resident_ctas)) / double(readers);
  // Slightly faster than DRAM delivers, so that its queues stay short but never empty.
  constexpr double interval_factor = 0.92;
  // The next kernel's launch latency is about the time in which each CTA loads this much.
  constexpr int lead_bytes = 48 << 10;
  // Over several waves, the CTAs that read the same weights drift apart.
  const bool reads_concurrently =
      readers <= scheduler.schedule().cluster_m ||
      (ctas <= max_resident_ctas && problem.m <= Scheduler::band_tokens);
  const int multiply_adds_per_cycle = 32768 / info(c.mma).bits;
  const double tile_cycles =
      double(c.rows()) * c.columns * double(problem.k) / multiply_adds_per_cycle;
  const int stores = c.rows() / block_rows * c.store_chunks();
  return {.early_interval = int(interval_factor * bytes_per_step / machine.device.bytes_per_second *
                                1e6 * machine.cycles_per_us()),
          .trigger_lead = 1 + lead_bytes / c.weight_layout().bytes(),
          .store_interval = int(std::min(4000.0, 0.75 * tile_cycles / stores)),
          .evict_first = problem.grouping == Grouping::none
                             ? reads_concurrently && problem.batches == 1
                             : 2 * rows <= c.tokens()};
}

LaunchConfig make_launch_config(const Config& c, const Problem& problem, const Schedule& schedule,
                                const Machine& machine) {
  const TileShape tile = balance_tile(c, problem);
  LaunchConfig launch{Scheduler(problem, tile, schedule), tile.tokens,
                      select_store_path(c, problem, schedule)};
  const int64_t units = launch.scheduler.units();
  const int pipeline_bytes = get_pipeline_bytes(c, problem, schedule.stages);
  const int epilogue_bytes = get_epilogue_bytes(c, problem, launch.store_path);
  // Lets the prologue's CTAs be resident on the same SM, if this kernel leaves them registers.
  const int prologue_bytes = has_prologue(c, problem) && !c.reallocates_registers()
                                 ? 3 * (reserved_shared_bytes + 256)
                                 : 0;
  const bool lists_segments =
      (problem.grouping == Grouping::offsets || problem.grouping == Grouping::masked) &&
      problem.groups <= max_groups_listed_in_cta;
  // Returns how many clusters are then resident at once.
  const auto set_buffer_bytes = [&](int bytes) {
    launch.segments_offset = lists_segments ? bytes : 0;
    launch.resident_rows_offset = bytes;
    launch.shared_bytes = c.header_bytes() + bytes +
                          (lists_segments ? int(GroupTable::bytes(problem)) : 0) +
                          (c.fuses_prologue ? ResidentRowLayout(problem, c.mma).get_bytes() : 0);
    launch.ctas_per_sm =
        std::min(c.max_ctas_per_sm(),
                 (machine.device.shared_bytes + reserved_shared_bytes - prologue_bytes) /
                     (launch.shared_bytes + reserved_shared_bytes));
    return int64_t{launch.ctas_per_sm} * machine.clusters.at(launch.scheduler.cluster_size());
  };
  launch.clusters = units;
  const bool has_several_waves = units > set_buffer_bytes(std::max(pipeline_bytes, epilogue_bytes));
  if ((has_several_waves && launch.stages_output()) ||
      may_stage_residual(problem, launch.store_path)) {
    // Persistent CTAs load the next tile during the store, and `c` is loaded during the mainloop,
    // so the staging buffer cannot alias the pipeline stages.
    launch.staging_offset = pipeline_bytes;
    launch.clusters = std::min(units, set_buffer_bytes(pipeline_bytes + epilogue_bytes));
  }
  return launch;
}

std::vector<Schedule> list_schedules(const Config& c, const Problem& problem,
                                     const Machine& machine) {
  std::vector<Schedule> schedules;
  const Problem sizing_problem = get_sizing_problem(problem);
  const int64_t steps = ceil_div(problem.k, c.tile_k);
  const int64_t tiles = Scheduler(problem, c.tile(), {}).units();
  const bool fixes_order = problem.batch_invariant && !c.has_integer_accumulators();
  for (int split = 1; split <= (fixes_order ? 1 : std::min<int64_t>(max_cluster, steps)); ++split) {
    if (split > 1 && tiles * split > int64_t{4} * machine.device.processors) break;
    for (const auto& [cluster_m, cluster_n] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      const int size = split * cluster_m * cluster_n;
      if (size > max_cluster || machine.clusters.at(size) == 0) continue;
      if (cluster_m > 1 && problem.m <= c.tokens()) continue;
      if (cluster_n > 1 && (problem.n <= c.channels() || c.tokens() < 64)) continue;
      // The deepest pipeline for each occupancy: one, two or three CTAs per SM.
      int ctas_per_sm = 0;
      for (int stages = max_stages; stages >= 2 && ctas_per_sm < c.max_ctas_per_sm(); --stages) {
        // Each stage belongs to one slice, which observes all of its barrier's phases.
        if (stages % c.slices != 0 ||
            (c.slices > 1 && stages < 2 * c.slices && ceil_div(steps, split) > stages))
          continue;
        const Schedule schedule{split, cluster_m, cluster_n, stages};
        const LaunchConfig launch = make_launch_config(c, sizing_problem, schedule, machine);
        const bool has_idle_stages =
            launch.staging_offset == 0 &&
            stages > round_up(std::max<int64_t>(2, ceil_div(steps, split)), c.slices);
        // With row ids, the bound on the units is too loose to give each a CTA. But where the
        // summation order is fixed, no other family may take over.
        const bool has_idle_ctas = problem.grouping == Grouping::row_ids && !fixes_order &&
                                   launch.clusters > int64_t{4} * machine.device.processors;
        if (launch.ctas_per_sm <= ctas_per_sm || has_idle_stages || has_idle_ctas) continue;
        ctas_per_sm = launch.ctas_per_sm;
        schedules.push_back(schedule);
      }
    }
  }
  return schedules;
}

}  // namespace quantgemm::cuda::wgmma
