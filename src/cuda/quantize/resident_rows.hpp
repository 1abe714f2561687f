// The parameters of a quantizer that runs inside a GEMM's launch. Every CTA repeats it, so it pays
// only for the few rows at which a launch of its own would cost more.
#pragma once

#include "cuda/quantize/quantize.hpp"
#include "gemm/epilogue.hpp"

namespace quantgemm::cuda {

inline constexpr int max_resident_rows = 4;
/// The K that resident rows are stored by, which is also the only scale block that they support.
inline constexpr int resident_slab_k = 128;

/// What planners subtract from such a kernel's estimate. A second launch costs an eager caller
/// several microseconds of host time, which the cost models, fitted to graphs, do not see.
inline constexpr double saved_launch_us = 0.7;

/// Why a kernel cannot quantize the activations of `p` itself, or null.
constexpr const char* check_resident_rows(const Problem& p) {
  if (!p.quantizes_input() || p.has_permutation)
    return "it quantizes float activations in their own order";
  if (p.m > max_resident_rows || p.batches != 1 || p.grouping != Grouping::none)
    return "it quantizes one matrix of up to 4 rows";
  if (!is_half(p.input) || !p.a_aligned || p.k % 8 != 0)
    return "it reads f16 or bf16 rows of whole 16-byte vectors";
  const bool has_own_scales = p.a.scale == Type::f32 && p.a.block_rows == 1 && !p.has_zero_points &&
                              (p.a.block_k == whole || p.a.block_k == resident_slab_k);
  if (!has_own_scales || (p.a.element != Type::i8 && p.a.element != Type::e4m3))
    return "it quantizes to INT8 or E4M3, with a scale for each row or each 128 of K";
  return nullptr;
}

/// In shared memory: a maximum for each warp and a scale for each row, the values as
/// [slab][row][K], and the block scales as [slab][row]. Zeros pad the rows to an even slab count.
struct ResidentRowLayout {
  static constexpr int token_scales_offset = 64;
  static constexpr int values_offset = 128;

  int rows = 0;
  int slabs = 0;
  int slab_bytes = 0;
  int log2_row_slots = 0;  ///< Warp w takes a part of row `w % 2^log2_row_slots`, if that exists.

  ResidentRowLayout() = default;
  constexpr ResidentRowLayout(const Problem& p, Type math)
      : rows(int(p.m)),
        slabs(2 * int(ceil_div(p.k, 2 * resident_slab_k))),
        slab_bytes(rows * resident_slab_k * info(math).bits / 8),
        log2_row_slots(std::bit_width(unsigned(p.m - 1))) {}

  constexpr int get_block_scales_offset() const { return values_offset + slabs * slab_bytes; }
  constexpr int get_bytes() const { return get_block_scales_offset() + slabs * rows * 4; }
};

struct ResidentRowParams {
  ResidentRowLayout layout;
  int k = 0;
  Type input = Type::none;
  Type element = Type::none;
  bool has_block_scales = false;
  bool global_divides = true;
  BroadcastVector values;
  BroadcastVector static_scales;
  BroadcastVector global_scale;

  ResidentRowParams() = default;
  /// Takes over the scales of `a`, which the epilogue then must not load.
  ResidentRowParams(const Problem& p, Type math, Tensor& a)
      : layout(p, math),
        k(int(p.k)),
        input(p.input),
        element(p.a.element),
        has_block_scales(p.a.blocked()),
        global_divides(p.a.global_divides),
        values(BroadcastVector::from_rows(a.values)),
        static_scales(BroadcastVector::from_rows(a.scales)),
        global_scale(BroadcastVector::from_rows(a.global_scale)) {
    a.scales = a.global_scale = {};
  }
};

}  // namespace quantgemm::cuda
