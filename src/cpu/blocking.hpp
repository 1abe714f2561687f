// How a problem is partitioned for one instruction set, and the layout of its packed activations.
#pragma once

#include "cpu/routines.hpp"

namespace quantgemm::simd {

/// A multiple of every strip, and of every block of a transposed output.
inline constexpr int tile_token_multiple = 96;
/// A tile's accumulators stay in the L2 cache, and decoding its weights takes a few percent of its
/// time.
inline constexpr int max_tile_tokens = 3 * tile_token_multiple;
/// Up to this many tokens, each thread packs its own panels, which is faster than a barrier.
inline constexpr int max_local_tokens = 4;
/// The capacity of a thread's buffer for the activations that it packs itself.
inline constexpr int local_words = 48 * 1024;

/// Holds any slot: its values, up to as many scales, and padding for a vector load of the last.
using SlotBuffer = std::array<uint32_t, std::size_t{2} * float_step_k * max_strip_tokens + 16>;

/// Activations are packed into slots, as [batches][steps along K][strips of tokens]. A slot holds a
/// panel, then the result of `pack_a`.
struct Blocking {
  Blocking(const Problem& problem, const Routines& routines)
      : problem(problem),
        routines(routines),
        gemm(select_gemm_routines(problem, routines)),
        integers(accumulates_integers(problem.a, problem.b)),
        step_k(integers ? integer_step_k : float_step_k),
        value_words(step_k / gemm.elements_per_word * gemm.strip_tokens),
        slot_words(value_words + count_blocks_per_step(problem.a) * gemm.strip_tokens + 1),
        has_shared_panels(problem.grouping != Grouping::general && problem.m > max_local_tokens),
        step_count(ceil_div(problem.k, step_k)),
        strip_count(ceil_div(problem.m, gemm.strip_tokens)) {}

  /// In words, from the start of the scratch memory.
  int64_t get_slot_offset(int64_t batch, int64_t step, int64_t strip) const {
    return ((batch * step_count + step) * strip_count + strip) * slot_words;
  }

  /// The part of `rows` that lies in one step.
  Window slice_step(Window rows, int64_t step) const {
    rows.column = step * step_k;
    rows.columns = int(std::min<int64_t>(step_k, rows.columns - rows.column));
    return rows;
  }

  Panel get_panel(uint32_t* slot) const { return {slot, slot + value_words}; }

  void pack_slot(const Tensor& a, const Window& strip, uint32_t* slot) const {
    slot[slot_words - 1] = gemm.pack_a(a, strip, get_panel(slot));
  }

  bool has_omitted_values(const uint32_t* slot) const { return slot[slot_words - 1] != 0; }

  const Problem& problem;
  const Routines& routines;
  const GemmRoutines& gemm;
  bool integers;
  int step_k;
  int value_words;
  int slot_words;
  /// Whether all threads first fill the slots in the scratch memory. Otherwise each tile packs its
  /// own tokens: the sizes of general groups are unknown at planning time.
  bool has_shared_panels;
  int64_t step_count;
  int64_t strip_count;

 private:
  static const GemmRoutines& select_gemm_routines(const Problem& p, const Routines& routines) {
    if (accumulates_integers(p.a, p.b)) return routines.integers;
    const bool pairs_share_scales = p.a.block_k % 2 == 0 && p.b.block_k % 2 == 0;
    const bool is_exact_in_bf16 = (p.a.element == Type::bf16 || is_quantized(p.a.element)) &&
                                  is_quantized(p.b.element) && pairs_share_scales;
    return routines.bf16.elements_per_word != 0 && is_exact_in_bf16 ? routines.bf16 : routines.f32;
  }

  /// An upper bound on the scales that a row of activations has in one step.
  static int count_blocks_per_step(const Format& format) {
    if (!format.blocked()) return 1;
    return (float_step_k - 1) / format.block_k + (float_step_k % format.block_k == 0 ? 1 : 2);
  }
};

}  // namespace quantgemm::simd
