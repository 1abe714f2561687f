#include "cuda/streaming/planner.hpp"

#include "cuda/quantize/upconvert.hpp"

namespace quantgemm::cuda::streaming {
namespace {

/// Up to here, a warp lists the segments sooner than a kernel of its own would.
constexpr int max_groups_listed_in_cta = 512;
/// Each further tile of tokens decodes the weights again, so larger tiles win long before this.
constexpr int max_rows_per_group = 64;

Decoder select_decoder(const Format& weights) {
  if (weights.has_integer_groups())
    return weights.block_k % tile_k == 0 ? Decoder::int4 : Decoder::int4_chunks;
  return weights.has_global_scale() ? Decoder::nvfp4 : Decoder::mxfp4;
}

Type select_math(const Problem& p) {
  if (!is_quantized(p.a.element)) return p.a.element;
  const bool multiplies_bytes = p.a.element == Type::i8 && has_8bit_decoder_operands(p) &&
                                select_decoder(p.b) == Decoder::int4;
  return multiplies_bytes ? Type::i8 : Type::bf16;
}

}  // namespace

const char* check_support(const Variant& variant, const Problem& p, const Target& target) {
  const Config& c = variant.config;
  if (target.capability < min_capability)
    return "it needs code for compute capability 8.0 or later";
  if (p.b.bits() != 4 || !p.b.blocked() || select_decoder(p.b) != c.decoder)
    return "it decodes weights of another format";
  if (select_math(p) != c.math) return "the activations need another instruction";
  if (const char* reason = c.fuses_prologue ? check_resident_rows(p) : nullptr) return reason;
  if (c.fuses_prologue && (p.a.blocked() || is_integer_code(p.a.element) != c.multiplies_bytes()))
    return "it quantizes to another format";
  if (const char* reason = check_exact_decoding(c.math, p)) return reason;
  if (!p.preparation.settled || !p.preparation.packed || !p.b_aligned ||
      p.b.tiled_scales != p.b.has_byte_scales())
    return "it needs prepared weights whose K is a multiple of 32";
  if (c.decoder == Decoder::mxfp4 && !p.preparation.fits_f16)
    return "prepare has found MX scales outside the range of f16";
  if (!upconverts_activations(c, p) && !gets_aligned_activations(p))
    return "it needs contiguous rows that start at multiples of 16 bytes";
  if (p.batch_invariant) return "its split of K among warps changes the order of the sum";
  if (p.grouping == Grouping::general) return "it takes no general groups";
  if (p.transposed_output) return "it stores scale blocks along N only";
  if (p.d.has_byte_scales() && variant.tile_channels % p.d.block_k != 0)
    return "its tile would cut the output's blocks";
  if (p.weight_batches() * p.m * p.n * p.k == 0) return "the problem is empty";
  if (p.k > 1 << 24 || p.n > 1 << 24) return "it takes N and K up to 2^24";
  if (p.grouping == Grouping::none ? p.m > max_rows_per_group
                                   : p.expected_rows > p.groups * max_rows_per_group)
    return "it takes up to 64 rows for each weight matrix";
  return nullptr;
}

int count_resident_ctas(const Config& c, const LaunchConfig& launch, const Target& target) {
  constexpr int reserved_shared_bytes = 1024;  // CUDA's own, for each CTA.
  constexpr int registers_per_scheduler = 16384;
  const int warp_limit = 4 * (registers_per_scheduler / (32 * c.max_registers()));
  return std::min((target.shared_bytes() + reserved_shared_bytes) /
                      (launch.shared_bytes + reserved_shared_bytes),
                  warp_limit / launch.warps);
}

LaunchConfig make_launch_config(const Variant& variant, const Problem& p, const Schedule& schedule,
                                const Target& target) {
  const auto& [c, tile_channels] = variant;
  const int warps = schedule.split_k;
  const int k_stride = warps * tile_k;
  const bool grouped = p.grouping != Grouping::none;
  LaunchConfig launch{
      .layout = SharedLayout(c, tile_channels, int(std::min<int64_t>(p.m, c.tokens())), warps,
                             p.k > k_stride ? stage_count : 1),
      .group_size = FastDivmod(p.b.block_k == whole ? p.k : p.b.block_k),
      .m = int(p.m),
      .n = int(p.n),
      .k = int(p.k),
      .tile_channels = tile_channels,
      .k_stride = k_stride,
      .scale_tile_count = int(scale_shape(p.b, p.n, p.k).columns / scale_tile_columns),
      .warps = warps,
      .lists_segments =
          grouped && p.grouping != Grouping::row_ids && p.groups <= max_groups_listed_in_cta,
      .scheduler = Scheduler(p, {c.tokens(), tile_channels, tile_k}, {.launch = schedule.launch}),
  };
  launch.shared_bytes = launch.layout.pipelines_end +
                        (launch.lists_segments ? int(GroupTable::bytes(p)) : 0) +
                        (c.fuses_prologue ? ResidentRowLayout(p, c.math).get_bytes() : 0);
  int64_t cta_count = launch.scheduler.units();
  // Grouped CTAs are persistent, since each has to find the segments first.
  if (grouped)
    cta_count = std::min(
        cta_count, int64_t{target.device.processors} * count_resident_ctas(c, launch, target));
  if (schedule.launch.max_processors > 0)
    cta_count = std::min<int64_t>(cta_count, schedule.launch.max_processors);
  launch.cta_count = int(cta_count);
  launch.has_direct_tiles =
      !grouped && p.batches == 1 && p.m <= c.tokens() && cta_count == launch.scheduler.units();
  return launch;
}

std::vector<Schedule> list_schedules(const Variant& variant, const Problem& problem,
                                     const Target& target) {
  std::vector<Schedule> schedules;
  for (const int warps : {1, 2, 3, 4, 6, 8, 12, max_warps}) {
    const Schedule schedule{.split_k = warps, .stages = stage_count};
    if (variant.config.fuses_prologue &&
        warps % (1 << ResidentRowLayout(problem, variant.config.math).log2_row_slots) != 0)
      continue;
    if (warps <= ceil_div(problem.k, tile_k) &&
        count_resident_ctas(variant.config, make_launch_config(variant, problem, schedule, target),
                            target) > 0)
      schedules.push_back(schedule);
  }
  return schedules;
}

}  // namespace quantgemm::cuda::streaming
