// For mainloops that decode weights: when that is exact, and the activations to match.
#pragma once

#include "backend/kernel_arguments.hpp"
#include "cuda/quantize/quantize.hpp"
#include "format/arena.hpp"

namespace quantgemm::cuda {

/// Why an element times its block scale might round in `math`, or null. Integer groups pass, since
/// a kernel may round each of their decoded weights once.
constexpr const char* check_exact_decoding(Type math, const Problem& p) {
  // E2M1 and E2M3 are multiples of 1/8, so bf16's subnormals hold them under the least MX scale.
  const auto always_fits = [&](const Format& format) {
    return !format.blocked() || format.has_global_scale() || format.has_integer_groups() ||
           (math == Type::bf16 && is_float_code(format.element) &&
            info(format.element).exponent_bias == 1);
  };
  // Rounding floats to an MX grid keeps them within bf16, whatever its element type.
  const bool rounds_floats = math == Type::bf16 && p.quantizes_input() && p.a.has_exponent_scales();
  if (!rounds_floats && !always_fits(p.a))
    return "the activations times their scales may not be exact in 16 bits";
  if (!always_fits(p.b) && !(math == Type::f16 ? p.preparation.fits_f16 : p.preparation.fits_bf16))
    return "prepare has not found the MX weights to be exact in the instruction's type";
  return nullptr;
}

/// Whether the activations must take the decoder's order, as the weights are not packed in it.
constexpr bool reorders_activations(const Problem& p) {
  return p.b.bits() == 4 && !p.preparation.packed;
}

/// Whether packed 4-bit weights can meet the activations in an 8-bit instruction, given a decoder.
constexpr bool has_8bit_decoder_operands(const Problem& p) {
  return has_unblocked_8bit_activations(p) && p.preparation.packed && gets_aligned_activations(p) &&
         p.grouping != Grouping::general;
}

/// Activations rewritten in a kernel's workspace, for instructions of type `math`. Where that has
/// 16 bits, quantized ones become bf16 and others keep their type.
struct UpconvertedActivations {
  View values;
  View maxima;
  View row_scales;

  static UpconvertedActivations partition_workspace(const Problem& p, Type math, Arena& arena) {
    const Type type = is_quantized(p.a.element) && is_half(math) ? Type::bf16 : p.a.element;
    UpconvertedActivations upconverted{
        arena.aligned_view(type, p.batches, {p.m, round_up(p.k, packing_group)})};
    if (p.quantizes_input() && p.a.has_global_scale())
      upconverted.maxima = arena.aligned_view(Type::i32, p.batches, {1, partial_amax_count});
    if (p.quantizes_input() && !p.a.blocked() && upconverts_from_floats(p))
      upconverted.row_scales = arena.view(Type::f32, p.batches, {p.m, 1});
    return upconverted;
  }

  /// Enqueues the pass over `op.a`, adjusts `op` to it, and returns the values to multiply.
  View fill(const KernelArguments& arguments, Operands& op) const {
    const bool in_decoder_order = reorders_activations(arguments.problem);
    // A quarter of any MX code times any scale is within bf16's range.
    const float factor =
        op.a.format.has_exponent_scales() && !arguments.problem.quantizes_input() ? 0.25F : 1;
    op.alpha /= factor;
    View to = values;
    View scales = row_scales;
    to.batches = scales.batches = op.a.values.batches;
    if (!in_decoder_order) to.columns = op.a.values.columns;
    (op.a.values.type == op.a.format.element ? upconvert_activations : quantize_and_upconvert)(
        op.a,
        {to, GroupIndex(op), in_decoder_order, factor,
         arguments.finds_global_scale ? static_cast<uint32_t*>(maxima.data) : nullptr, scales},
        arguments.context);
    if (scales) op.a.scales = scales;
    return to;
  }
};

}  // namespace quantgemm::cuda
