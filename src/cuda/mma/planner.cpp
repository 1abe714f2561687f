#include "cuda/mma/planner.hpp"

#include "cuda/quantize/upconvert.hpp"
#include "gemm/epilogue.hpp"

namespace quantgemm::cuda::mma {
namespace {

bool promotes(Type element, const Problem& p) {
  const auto is_supported = [&](const Format& format) {
    return format.element == element && !format.has_integer_groups() &&
           (!format.blocked() || (format.scale == Type::f32 && format.block_k == promotion_k));
  };
  return is_supported(p.a) && is_supported(p.b) && !accumulates_integers(p.a, p.b);
}

bool decodes_to_bytes(const Problem& p) {
  return p.a.element == Type::i8 && p.b.element == Type::i4 && has_8bit_decoder_operands(p);
}

const char* check_16_bit_formats(const Config& c, const Problem& p) {
  const bool supports_scales = c.has_groups() || p.b.has_integer_groups()
                                   ? c.has_groups() && p.b.has_integer_groups()
                               : p.b.blocked() ? p.b.scale == c.scales
                                               : !c.has_fp8_scales();
  if (p.b.element != c.weights || !supports_scales) return "it takes weights of another format";
  // Without an FP8 instruction, upconverting the activations once can be faster than decoding them
  // in each tile.
  if (accumulates_integers(p.a, p.b) || decodes_to_bytes(p) ||
      (promotes(Type::e4m3, p) && (c.has_fp8_instruction() || p.batch_invariant))) {
    return "another kernel takes both operands in 8 bits";
  }
  const Type upconverted = c.capability < 80 ? Type::f16 : Type::bf16;
  if ((is_quantized(p.a.element) ? upconverted : p.a.element) != c.math)
    return "the activations need another instruction";
  if (const char* reason = check_exact_decoding(c.math, p)) return reason;
  if (p.grouping == Grouping::general && upconverts_activations(c, p))
    return "general groups have no workspace in which to upconvert the activations";
  return nullptr;
}

const char* check_formats(const Config& c, const Problem& p) {
  if (c.accumulates_integers())
    return accumulates_integers(p.a, p.b) ? nullptr
                                          : "it multiplies INT8 with scales per row or tensor";
  if (c.decodes_to_bytes())
    return decodes_to_bytes(p)
               ? nullptr
               : "it multiplies aligned INT8, scaled per row or tensor, by packed INT4";
  if (!c.promotes()) return check_16_bit_formats(c, p);
  if (!promotes(c.weights, p))
    return "it multiplies two operands of its type, with f32 scales per 128 of K";
  if (c.width_ratio() == 1) return nullptr;
  if (!p.a.blocked() && !p.b.blocked()) return "without block scales, it has nothing to promote";
  return p.batch_invariant || p.grouping == Grouping::general
             ? "another kernel takes both operands in 8 bits"
             : nullptr;
}

}  // namespace

std::vector<Config> list_configs(int capability) {
  std::vector<Config> list;
  for (const Arithmetic& arithmetic : arithmetics) {
    for (const Tiling& tiling : tilings) {
      const Config config{tiling, arithmetic, capability};
      if (config.is_registered()) list.push_back(config);
    }
  }
  return list;
}

const char* check_support(const Config& c, const Problem& p, const Target& target) {
  if (!c.is_compiled()) return "it is not built for this compute capability";
  if (const char* reason = check_formats(c, p)) return reason;
  if (p.batch_invariant && c.slices != 2 && !c.accumulates_integers())
    return "tiles differ in summation order, so those with two slices of K serve every M";
  if (p.transposed_output && !c.supports_transposed_output())
    return "its tile is not one block of scales high";
  if (list_schedules(c, target).empty()) return "it needs more shared memory than the GPU has";
  return nullptr;
}

bool upconverts_activations(const Config& c, const Problem& p) {
  return c.decodes_to_bytes() ||
         (is_half(c.math) && (is_quantized(p.a.element) || reorders_activations(p)));
}

std::vector<Schedule> list_schedules(const Config& c, const Target& target) {
  // Turing copies through registers, so only one step is in flight.
  const int max_depth = c.capability < 80 ? 2 : max_stages;
  std::vector<Schedule> list;
  const int min_depth = c.prefetches_fragments() && c.capability >= 80 ? 3 : 2;
  for (int stages = min_depth; stages <= max_depth && get_resident_ctas(c, stages, target) > 0;
       ++stages)
    list.push_back({.stages = stages});
  return list;
}

int get_resident_ctas(const Config& c, int stages, const Target& target) {
  const int reserved = c.capability < 80 ? 0 : 1024;  // The driver's, for each CTA.
  return std::min(c.get_ctas_per_sm(c.capability),
                  (target.shared_bytes() + reserved) / (c.shared_bytes(stages) + reserved));
}

}  // namespace quantgemm::cuda::mma
