// The passes over activations that may precede a GEMM on a GPU.
#pragma once

#include "base/stream_context.hpp"
#include "cuda/common/limits.hpp"
#include "gemm/outliers.hpp"
#include "ops/amax_reduction.hpp"

namespace quantgemm::cuda {

void find_scales(const AmaxReduction& reduction, StreamContext context);

inline constexpr int partial_amax_count = 128;

/// The first stage of a per-tensor reduction. The quantizer does the second, which saves a launch.
void find_partial_amax(const AmaxReduction& reduction, uint32_t* maxima, StreamContext context);

/// Reads each value once. Returns false, having done nothing, for layouts that need more passes.
bool quantize_in_one_pass(const View& values, const Tensor& out, bool given_scales,
                          bool owns_row_padding, const GroupIndex& groups, StreamContext context);

/// Likewise for `Backend::quantize_and_check_nan`.
bool quantize_and_check_nan_in_one_pass(const View& values, const Tensor& out,
                                        const View& row_scales, const GroupIndex& groups,
                                        StreamContext context);

void permute_columns(const PermuteColumnsOp& permute, StreamContext context);

void split_outliers(const View& values, float threshold, const Tensor& out,
                    const Outliers& outliers, StreamContext context);

/// Activations as the tensor core operand beside decoded weights: in 16 bits each element times its
/// block scale, and in 8 bits the codes in the order of `to_decoder_order`.
struct Upconversion {
  View to;
  GroupIndex groups;
  bool in_decoder_order = false;  ///< In 16 bits, for weights that are not packed.
  float factor = 1;
  /// If set, NVFP4's global scale is computed, with this workspace of [batches][partial_maxima].
  uint32_t* maxima = nullptr;
  View row_scales;  ///< Gets the scales of a format that has one for each row.
};

/// The longest row that one CTA of the quantizer holds in its registers.
inline constexpr int max_one_pass_row_length = 32768;

/// Whether the activations are INT8 or E4M3, with scales that the epilogue applies.
constexpr bool has_unblocked_8bit_activations(const Problem& p) {
  return (p.a.element == Type::i8 || p.a.element == Type::e4m3) && !p.a.blocked();
}

/// Whether `quantize_and_upconvert` takes the problem's float activations.
constexpr bool upconverts_from_floats(const Problem& p) {
  if (!p.a_aligned) return false;
  if (p.a.has_byte_scales()) return p.a.bits() != 6;
  return has_unblocked_8bit_activations(p) && p.a.block_rows == 1 && p.preparation.packed &&
         p.k > 0 && p.k <= max_one_pass_row_length && p.batches <= max_grid_extent;
}

void quantize_and_upconvert(const Tensor& a, const Upconversion& upconversion,
                            StreamContext context);
/// For activations that are stored in their format.
void upconvert_activations(const Tensor& a, const Upconversion& upconversion,
                           StreamContext context);

}  // namespace quantgemm::cuda
